"""Host keys, the user's keys and agent, passwords and one-time codes."""

import asyncio
import dataclasses
import shutil
import subprocess
import threading
from pathlib import Path

import asyncssh
import pytest

from fabric_kernel.common.requests import commands as commands_requests
from fabric_kernel.config.target import Target
from fabric_kernel.errors import AuthError, UsageError
from fabric_kernel.providers import Machine
from fabric_kernel.providers.ssh import master, remote
from fabric_kernel.testing.machines import new_request
from tests.support.far_account import visible_folder
from tests.support.proxy import Proxy
from tests.support.ssh_user import User, configured, echoed, failure, linked, log_in, opened, say
from tests.support.sshd import Sshd, make_key
from tests.support.standins.machines import FakeMachine
from tests.support.standins.ssh_server import Login, SshServer, run_on


@pytest.fixture(scope="module")
def host():
    with visible_folder() as folder, Sshd(settings=[f"TrustedUserCAKeys {folder}/key.pub"]) as host:
        host.authority = folder / "key"
        make_key(host.authority)
        yield host


@pytest.fixture(autouse=True)
def short_linger(monkeypatch):
    monkeypatch.setattr(master, "LINGER_SECONDS", 2)


def authorize(host, path, passphrase="", kind="ed25519"):
    with host.authorized_keys.open("a") as file:
        file.write(make_key(path, passphrase, kind) + "\n")
    return str(path)


def run_the_fix(message):
    subprocess.run(message.partition("run: ")[2], shell=True, check=True, capture_output=True)


async def test_an_unknown_or_changed_host_key_is_refused_until_the_fix_is_run(host, tmp_path):
    known = tmp_path / "known hosts"
    target = configured(host, tmp_path, f'UserKnownHostsFile "{known}"')
    fingerprint = asyncssh.import_public_key(host.host_key).get_fingerprint()
    message = await failure(AuthError, target)
    assert f"is unknown: {fingerprint}" in message
    run_the_fix(message)
    await log_in(target)

    known.unlink()
    asking = configured(host, tmp_path, f'UserKnownHostsFile "{known}"', "StrictHostKeyChecking ask")
    assert f"is unknown: {fingerprint}" in await failure(AuthError, asking)
    assert "is unknown" in await failure(AuthError, asking, User("no"))
    await log_in(asking, user := User("yes"))
    assert fingerprint in user.prompts[0] and host.host_key in known.read_text()

    user = User()
    lax = configured(host, tmp_path, f'UserKnownHostsFile "{known}"', "StrictHostKeyChecking no")
    for kind in ("ed25519", "ecdsa"):
        known.write_text(f"[127.0.0.1]:{host.port} {make_key(tmp_path / kind, kind=kind)}\n")
        message = await failure(AuthError, lax)
        assert f"has changed to {fingerprint}" in message
    run_the_fix(message)
    for _ in range(2):
        await log_in(lax, user)
    assert len(user.notices) == 1 and "Permanently added" in user.notices[0]
    assert known.read_text().count(host.host_key) == 1


async def test_a_host_certificate_counts_only_from_an_authority_on_record(host, tmp_path, visible_path):
    authority, stranger = make_key(tmp_path / "authority"), make_key(tmp_path / "stranger")
    make_key(key := visible_path / "host_key", kind="ecdsa")
    sign = ["ssh-keygen", "-q", "-h", "-s", tmp_path / "authority", "-I", "test", "-n", "127.0.0.1"]
    subprocess.run([*sign, f"{key}.pub"], check=True)
    known = tmp_path / "known"
    with Sshd(settings=[f"HostKey {key}", f"HostCertificate {key}-cert.pub"]) as certified:
        target = configured(certified, tmp_path, f"UserKnownHostsFile {known}")
        known.write_text(f"@cert-authority * {authority}\n")
        await log_in(target)
        known.write_text(f"@cert-authority * {stranger}\n")
        assert "is unknown" in await failure(AuthError, target)
    assert "is unknown" in await failure(AuthError, configured(host, tmp_path, f"UserKnownHostsFile {known}"))


async def test_a_revoked_host_key_is_refused(host, tmp_path):
    (tmp_path / "known").write_text(f"{host.known_hosts.read_text()}@revoked * {host.host_key}\n")
    target = configured(host, tmp_path, f"UserKnownHostsFile {tmp_path}/known")
    assert "is revoked" in await failure(AuthError, target)


async def test_a_key_that_is_refused_or_is_no_key_is_named(host, tmp_path):
    stranger, notes = tmp_path / "it's mine", tmp_path / "notes"
    make_key(stranger)
    notes.write_text("no key")
    notes.chmod(0o600)
    bare = tmp_path / "config"
    bare.write_text(f"UserKnownHostsFile {host.known_hosts}\nIdentityAgent none\n")
    target = dataclasses.replace(host.target, ssh_config=str(bare))
    message = await failure(AuthError, target, identity=str(stranger))
    assert f"refused the key {stranger}" in message and "--identity" in message
    assert "is not a private key" in await failure(AuthError, target, identity=str(notes))
    assert "does not exist" in await failure(UsageError, host.target, identity=str(tmp_path / "absent"))
    assert "user name" in await failure(AuthError, host.target, address=f"nobody@127.0.0.1:{host.port}")


async def test_a_passphrase_is_asked_once_and_only_for_a_key_that_the_host_takes(host, tmp_path):
    make_key(tmp_path / "other", "other words")
    key = authorize(host, tmp_path / "key", "open sesame")
    config = tmp_path / "config"
    config.write_text(
        f"UserKnownHostsFile {host.known_hosts}\nIdentityAgent none\n"
        f"IdentityFile {tmp_path}/other\nIdentityFile {key}\n"
    )
    target = dataclasses.replace(host.target, ssh_config=str(config))
    assert "ssh-add" in await failure(AuthError, target)
    assert "Wrong passphrase" in await failure(AuthError, target, User(*"abcd"))

    user = User("typo", "open sesame", "never needed")
    with Proxy(host.port) as proxy:
        async with opened(target, user, address=host.through(proxy).target.address) as provider:
            machine = await provider.create(new_request())
            proxy.cut()
            await provider.attach(machine)
            assert await say(provider, machine, "echo", "in") == "in\n"
        assert proxy.accepted == 2
    assert user.prompts == [f"Enter passphrase for key '{key}': "] * 2


async def test_a_certificate_beside_the_key_is_offered(host, tmp_path):
    key = tmp_path / "key"
    make_key(key)
    sign = ["ssh-keygen", "-q", "-s", host.authority, "-I", "test", "-n", host.user, f"{key}.pub"]
    subprocess.run(sign, check=True)
    await log_in(host.target, identity=str(key))
    assert "ID test (serial 0)" in host.log.read_text()


async def test_the_agent_signs_and_is_never_forwarded(host, tmp_path, monkeypatch):
    key = authorize(host, tmp_path / "key")
    socket = host.folder / "agent"
    monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
    monkeypatch.setenv("HOME", str(tmp_path))
    config = tmp_path / "config"
    config.write_text(
        f"UserKnownHostsFile {host.known_hosts}\nForwardAgent yes\nIdentityFile {tmp_path}/no\n"
    )
    target = dataclasses.replace(host.target, ssh_config=str(config))
    assert "was offered no key" in await failure(AuthError, target)

    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            subprocess.run(["ssh-add", "-q", key], check=True)
            (tmp_path / "key").unlink()
            await log_in(target, identity=f"{key}.pub")
            async with opened(target) as provider:
                machine = await provider.create(new_request())
                assert await say(provider, machine, "sh", "-c", "echo ${SSH_AUTH_SOCK-none}") == "none\n"
        finally:
            agent.kill()


class _Prompts(Login):
    async def begin_auth(self, username):
        if self.host.link:
            self.connection.send_auth_banner(f"# To authenticate, visit: {self.host.link}\x1b]0;title\x07\n")
            await asyncio.to_thread(self.host.visited.wait, 60)
        return not self.host.link

    def connection_requested(self, host, port, *_):
        return host == "127.0.0.1"

    def password_auth_supported(self):
        return True

    def kbdint_auth_supported(self):
        return self.host.with_code

    def get_kbdint_challenge(self, username, lang, submethods):
        return "", "", "", [("Password:", False), ("Verification code:", True)]

    def validate_kbdint_response(self, username, responses):
        self.host.guesses.append(list(responses))
        return list(responses) == self.host.answers

    def validate_password(self, username, password):
        return self.validate_kbdint_response(username, [password])


class PromptingHost(SshServer):
    """Takes a password, or else a password and a code. sshd could do so only for a real account."""

    login = _Prompts

    def __init__(self, with_code):
        self.with_code, self.guesses = with_code, []
        self.link, self.visited = None, threading.Event()

    def __enter__(self):
        super().__enter__()
        self.machine = FakeMachine(self.folder / "home")
        make_key(self.folder / "id")
        (self.folder / "known").write_text(f"[127.0.0.1]:{self.port} {self.host_key}\n")
        config = self.folder / "config"
        config.write_text(
            f"UserKnownHostsFile {self.folder}/known\nIdentityFile {self.folder}/id\nIdentityAgent none\n"
        )
        self.target = Target("ssh", address=f"me@127.0.0.1:{self.port}", ssh_config=str(config))
        self.answers = ["hunter2", "123456"] if self.with_code else ["hunter2"]
        return self

    def __exit__(self, *details):
        self.machine.destroy()
        super().__exit__(*details)

    async def serve(self, channel):
        return await run_on(self.machine, channel)


def use_client(name, monkeypatch):
    if name == "asyncssh":
        which = shutil.which
        monkeypatch.setattr(shutil, "which", lambda cmd, **more: None if cmd == "ssh" else which(cmd, **more))
    monkeypatch.setattr(remote, "HAS_CONTROL_SOCKETS", name != "windows")


@pytest.fixture(params=["ssh password", "ssh code", "asyncssh code", "windows password"])
def prompting(request, monkeypatch):
    client, kind = request.param.split()
    use_client(client, monkeypatch)
    with PromptingHost(kind == "code") as host:
        yield host


@pytest.fixture
def with_code():
    with PromptingHost(with_code=True) as host:
        yield host


@pytest.mark.parametrize("client", ["asyncssh", "windows"])
async def test_a_computer_without_control_sockets_or_ssh_logs_in_with_a_key(
    host, tmp_path, monkeypatch, client
):
    use_client(client, monkeypatch)
    async with linked(host.target) as link:
        assert await link.call(commands_requests.run, argv=["sh", "-c", "exit 3"]) == 3
    unknown = configured(host, tmp_path, f"UserKnownHostsFile {tmp_path}/known")
    (tmp_path / "known").touch()
    assert "SHA256:" in await failure(AuthError, unknown)

    config = tmp_path / "config"
    config.write_text(f"UserKnownHostsFile {host.known_hosts}\nIdentityAgent none\n")
    options = {"identity": authorize(host, tmp_path / "key", "open sesame"), "ssh_config": str(config)}
    await failure(AuthError, host.target, **options)
    await log_in(host.target, User("open sesame"), **options)
    await log_in(host.target, **options)


async def test_a_login_link_is_shown_while_the_host_waits_for_it(prompting):
    prompting.link, user = "https://login.example/a/1f3", User()
    logging_in = asyncio.create_task(log_in(prompting.target, user))
    if remote.HAS_CONTROL_SOCKETS:
        await user.noticed.wait()
        assert prompting.link in user.notices[0] and "\x1b" not in user.notices[0]
        assert not logging_in.done()
    prompting.visited.set()
    await logging_in


async def test_one_code_serves_every_sandbox_and_the_process_that_cleans_up(with_code):
    user = User(*with_code.answers, "never needed")
    await asyncio.gather(*(log_in(with_code.target, user) for _ in range(3)))
    await log_in(with_code.target)
    assert len(with_code.connections) == 1 and user.answers == ["never needed"]


async def test_a_jump_hosts_code_is_asked_for_and_never_guessed(with_code, host, tmp_path):
    gate = f"Host gate\n HostName 127.0.0.1\n Port {with_code.port}\n"
    gate += Path(with_code.target.ssh_config).read_text()
    target = configured(host, tmp_path, gate, "Host 127.0.0.1\n ProxyJump me@gate")
    assert "nobody is there to type" in await failure(AuthError, target)
    assert not with_code.guesses
    await log_in(target, user := User(*with_code.answers))
    assert "Verification code" in user.prompts[1]


async def test_a_password_is_sent_once_and_only_when_somebody_typed_it(prompting):
    target, answers = prompting.target, prompting.answers
    assert "nobody is there to type" in await failure(AuthError, target)
    if remote.HAS_CONTROL_SOCKETS and shutil.which("ssh"):
        batch = configured(prompting, prompting.folder, "BatchMode yes")
        assert "nobody is there to type" in await failure(AuthError, batch, User(*answers))
    assert not prompting.guesses

    message = await failure(AuthError, target, User(*["mistyped"] * 20))
    assert "refused the password" in message and "mistyped" not in message
    assert {word for guess in prompting.guesses for word in guess} == {"mistyped"}

    user = User(*answers)
    await log_in(target, user)
    assert len(user.prompts) == len(answers) and all("me@127.0.0.1" in prompt for prompt in user.prompts)


class Away(User):
    """Could answer, but never does."""

    def __init__(self):
        super().__init__("never given")
        self.events = asyncio.Queue()

    async def ask(self, prompt, *, secret=False):
        self.events.put_nowait("asked")
        try:
            await asyncio.Future()
        finally:
            self.events.put_nowait("withdrawn")


async def test_a_prompt_that_nobody_answers_is_withdrawn_and_not_repeated(prompting):
    user, machine = Away(), Machine("fab-00000000")
    async with opened(prompting.target, user) as provider:
        attaching = asyncio.create_task(provider.attach(machine))
        assert await user.events.get() == "asked"
        attaching.cancel()
        with pytest.raises(asyncio.CancelledError):
            await attaching
        assert await user.events.get() == "withdrawn"
        # The link takes this error as the sign to wait for the user.
        with pytest.raises(AuthError, match="Nobody answered"):
            await provider.attach(machine)

        attaching = asyncio.create_task(provider.attach(machine))
        assert await user.events.get() == "asked"
        prompting.cut()
        # `ssh` learns that the host has hung up only when it has an answer to send.
        if remote.HAS_CONTROL_SOCKETS and shutil.which("ssh"):
            attaching.cancel()
            await asyncio.wait([attaching])
        else:
            with pytest.raises(AuthError, match="stopped waiting"):
                await attaching
        assert await user.events.get() == "withdrawn"
    assert not prompting.guesses


async def test_a_frontend_that_takes_no_input_has_its_say(prompting):
    class Mute(User):
        async def ask(self, prompt, *, secret=False):
            raise AuthError("The frontend takes no input. Use a key.")

    assert "takes no input" in await failure(AuthError, prompting.target, Mute("never given"))


async def test_a_dropped_link_waits_for_the_user_to_type_again(prompting):
    user = User(*prompting.answers)
    async with linked(prompting.target, user) as link:
        needs_user = asyncio.Event()
        link.on_change.subscribe(lambda: isinstance(link.trouble, AuthError) and needs_user.set())
        with link.channel(commands_requests.run, argv=["cat"]) as channel:
            assert await echoed(channel, b"before") == b"before"
            prompting.cut()
            await needs_user.wait()
            assert len(prompting.guesses) == 1
            user.answers += prompting.answers
            link.retry_now()
            assert await echoed(channel, b"after") == b"after"
    assert prompting.guesses == [prompting.answers] * 2
