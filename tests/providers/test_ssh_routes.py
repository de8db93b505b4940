"""The ways to a host and to its shell, and a link that breaks on the way."""

import asyncio
import hashlib
import random
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fabric_kernel.common.requests import commands as commands_requests
from fabric_kernel.config.target import Target
from fabric_kernel.errors import (
    AuthError,
    ConfigError,
    NoPythonError,
    ProviderError,
    TransientError,
    UsageError,
)
from fabric_kernel.testing.machines import new_request
from tests.support.needs import need_program
from tests.support.proxy import Proxy
from tests.support.ssh_user import User, configured, echoed, failure, linked, log_in, opened, say
from tests.support.sshd import Sshd, free_port, make_key

NETCAT = """
import os, socket, sys, threading
print("a proxy's chatter", file=sys.stderr)
far = socket.create_connection((sys.argv[1], int(sys.argv[2])))
def send():
    while data := os.read(0, 65536):
        far.sendall(data)
    os._exit(0)
threading.Thread(target=send, daemon=True).start()
while data := far.recv(65536):
    os.write(1, data)
"""


@pytest.fixture
def proxy(host):
    with Proxy(host.port) as proxy:
        proxy.target = host.through(proxy).target
        yield proxy


async def test_the_users_own_config_applies(host, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ssh = tmp_path / ".ssh"
    ssh.mkdir()
    shutil.copy(host.identity, ssh / "lab_key")
    (ssh / "known_hosts").write_text(f"the-lab {host.host_key}\n")
    (ssh / "more").write_text(f"Host lab\n HostName 127.0.0.1\n Port={host.port}\n HostKeyAlias the-lab\n")
    (ssh / "config").write_text(
        f"UserKnownHostsFile {ssh}/known_hosts\nConnectTimeout 30s # a comment\nServerAliveInterval 1m\n"
        "IgnoreUnknown UseKeychain\nInclude ~/.ssh/mo*\nHost other\n User nobody\n"
        f'Match originalhost=lab exec "test %h = 127.0.0.1 -a %n = lab"\n User {host.user}\n'
        "Host *\n UseKeychain yes\n AddKeysToAgent yes\n IdentityAgent none\n Compression yes\n"
        " RequestTTY force\n RemoteCommand tmux attach\n ForwardX11 yes\n ControlPath none\n"
        f" ForkAfterAuthentication yes\n StdinNull yes\n IdentityFile {ssh}/absent\n"
        f"Match final host 127.0.0.1\n IdentityFile {ssh}/%n_key\n"
    )
    await log_in(Target("ssh", address="lab"))
    assert "nobody@127.0.0.1" in await failure(AuthError, Target("ssh", address="nobody@lab"))
    (ssh / "config").write_text("HostName 127.0.0.1\nPort many\n")
    assert str(ssh / "config") in await failure(ConfigError, Target("ssh", address="lab"))


async def test_jump_hosts_are_passed_in_order_and_their_keys_checked(host, proxy, tmp_path):
    def jumping(jumps, *lines):
        gate = f"Host gate\n User {host.user}\n HostName 127.0.0.1\n Port {proxy.port}"
        lab = f"Host lab\n User {host.user}\n HostName 127.0.0.1\n ProxyJump {jumps}"
        return configured(host, tmp_path, gate, *lines, lab, address=f"lab:{host.port}")

    await log_in(jumping(f"%r@gate,ssh://{host.user}@127.0.0.1:{proxy.port}"))
    assert proxy.accepted == 2
    assert "key of elsewhere is unknown" in await failure(
        AuthError, jumping("gate", "HostKeyAlias elsewhere")
    )
    closed = free_port()
    message = await failure(TransientError, jumping("gate"), address=f"lab:{closed}")
    assert f"Can't reach 127.0.0.1:{closed}" in message


async def test_a_proxy_command_carries_the_connection_and_its_failure_is_shown(host, tmp_path):
    (tmp_path / "net cat.py").write_text(NETCAT)
    await log_in(
        configured(host, tmp_path, f"ProxyCommand {sys.executable} '{tmp_path}/net cat.py' %h ${{NO:-%p}}")
    )
    for command, said in [("sh -c 'echo token expired >&2'", "token expired"), ("no-such-tool", "not found")]:
        message = await failure(TransientError, configured(host, tmp_path, f"ProxyCommand {command}"))
        assert "ProxyCommand" in message and said in message


async def test_a_login_held_open_on_a_control_socket_is_used(host, proxy, tmp_path):
    key = tmp_path / "key"
    shutil.copy(host.identity, key)
    config = tmp_path / "config"
    config.write_text(
        f"ControlMaster auto\nControlPath {host.folder}/%p\nIdentityFile {key}\nIdentityAgent none\n"
        f"UserKnownHostsFile {host.known_hosts}\n"
    )
    target = Target("ssh", address=proxy.target.address, ssh_config=str(config))
    await log_in(target)
    assert not (host.folder / str(proxy.port)).exists()

    command = ["ssh", "-F", config, f"ssh://{target.address}", "echo; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as master:
        try:
            master.stdout.readline()
            key.unlink()
            make_key(key)
            before = proxy.accepted
            async with linked(target) as link:
                with link.channel(commands_requests.run, argv=["cat"]) as channel:
                    assert await echoed(channel, bytes(1 << 20)) == bytes(1 << 20)
            assert proxy.accepted == before and master.poll() is None
        finally:
            master.kill()
    assert "refused the key" in await failure(AuthError, target)


async def test_the_terminal_command_keeps_its_arguments(host):
    async with opened(host.target, identity=str(host.identity)) as provider:
        command = provider.terminal_command(await provider.create(new_request()), ["echo", "it's $é"])
    assert subprocess.run(command, input=b"", capture_output=True).stdout.decode() == "it's $é\n"


async def test_a_host_that_is_not_there_is_named(host, proxy, tmp_path):
    closed = f"127.0.0.1:{free_port()}"
    assert f"{closed}: Connection refused" in await failure(TransientError, host.target, address=closed)
    proxy.stall()
    impatient = configured(proxy, tmp_path, "ConnectTimeout 1")
    assert "no answer in time" in await failure(TransientError, impatient)
    proxy.refuse()
    assert "Can't reach" in await failure(TransientError, proxy.target)
    for address in ("", "-oProxyCommand=x", "a b", "lab:0", "lab:99999", "me:secret@lab", "$(id)"):
        assert "secret" not in await failure(UsageError, host.target, address=address)


async def test_no_ssh_outlives_a_process_that_is_killed(host, proxy):
    program = (
        "import asyncio, sys\nfrom fabric_kernel.providers.ssh import Remote, Route\n"
        "from fabric_kernel.reporter import Reporter\n"
        "async def main():\n"
        "    remote = Remote(Route.checked(sys.argv[1], None, sys.argv[2]), Reporter())\n"
        "    process = await remote.spawn(['cat'])\n"
        "    print(flush=True); await process.wait()\n"
        "asyncio.run(main())"
    )
    command = [sys.executable, "-c", program, proxy.target.address, proxy.target.ssh_config]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        helpers = psutil.Process(owner.pid).children(recursive=True)
        (folder,) = {word for each in helpers for word in each.cmdline() if word.endswith("/control")}
        proxy.stall()
        owner.kill()
    assert len(helpers) >= 3 and not psutil.wait_procs(helpers, timeout=30)[1]
    assert not Path(folder).parent.exists()


@pytest.mark.parametrize("shell", ["bash", "zsh", "tcsh", "fish"])
async def test_any_login_shell_and_banner_will_do(shell, visible_path):
    (visible_path / "notice").write_text("Authorised use only\n")
    banner = "Welcome é\x1b[0m\nfabric-link {}\nno newline"
    with Sshd(shell=need_program(shell), banner=banner, settings=[f"Banner {visible_path}/notice"]) as host:
        awkward = 'it\'s "é" $HOME `x` !! \\n %s {a,b} ~ *\n\tline'
        async with opened(host.target, user := User()) as provider:
            assert (
                await say(provider, await provider.create(new_request()), "printf", "%s", awkward) == awkward
            )
        assert user.notices == [f"Logging in to {host.target.address}:\nAuthorised use only"]
        async with linked(host.target) as link:
            assert await link.call(commands_requests.run, argv=["sh", "-c", "exit 3"]) == 3


async def test_a_host_without_a_shell_or_python_is_named():
    with Sshd(shell=need_program("nologin")) as host:
        assert "not available). Use an account that has a shell" in await failure(ProviderError, host.target)
    with Sshd(python=False) as host, pytest.raises(NoPythonError, match=r"3\.10.*--python"):
        async with linked(host.target):
            pass


@pytest.mark.parametrize("fault", ["cut", "stall", "outage"])
async def test_the_link_mends_itself_and_loses_nothing(proxy, fault):
    data = random.Random(0).randbytes(12 << 20)
    async with linked(proxy.target, timeout=1.5) as link:
        troubles = asyncio.Queue()
        link.on_change.subscribe(lambda: troubles.put_nowait(link.trouble))
        with link.channel(commands_requests.run, argv=["cat"]) as channel:
            for start in range(0, len(data), 1 << 20):
                channel.send_nowait(b"0" + data[start : start + (1 << 20)])
            channel.finish()
            received = hashlib.sha256((await channel.receive())[1:])
            {"cut": proxy.cut, "stall": lambda: proxy.stall(new=False), "outage": proxy.refuse}[fault]()
            while fault == "outage" and "Can't reach" not in str(await troubles.get()):
                pass
            if fault == "outage":
                proxy.mend()
            async for message in channel:
                received.update(message[1:])
            assert await channel.result() == 0
    assert received.digest() == hashlib.sha256(data).digest()
    assert proxy.accepted > 1


async def test_keys_are_exchanged_again_in_mid_transfer(tmp_path):
    with Sshd(settings=["RekeyLimit 256K"]) as host:
        lines = (f"UserKnownHostsFile {tmp_path}/known", "StrictHostKeyChecking accept-new")
        async with opened(configured(host, tmp_path, *lines)) as provider:
            machine = await provider.create(new_request())
            assert len(await say(provider, machine, "head", "-c", "4000000", "/dev/zero")) == 4_000_000
