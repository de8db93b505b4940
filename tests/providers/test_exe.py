import asyncio
import subprocess
import sys

import pytest

from fabric_kernel.common.requests import commands as commands_requests
from fabric_kernel.config.target import Target
from fabric_kernel.errors import (
    AuthError,
    ProviderError,
    QuotaError,
    SandboxGoneError,
    TransientError,
    UsageError,
)
from fabric_kernel.providers import Machine
from fabric_kernel.testing import ProviderContract
from fabric_kernel.testing.machines import new_request
from tests.support.network import live
from tests.support.ssh_user import User, echoed, linked, opened, say
from tests.support.sshd import make_key
from tests.support.standins.exe import UNKNOWN_IMAGE, ExeDev


@pytest.fixture
def service():
    with ExeDev() as service:
        yield service


class TestExe(ProviderContract):
    @pytest.fixture
    def target(self, request):
        return Target("exe") if live("exe") else request.getfixturevalue("service").target


async def test_options_reach_a_vm_that_takes_a_while_to_boot(service):
    service.boot_failures = 2
    options = {"image": "it's/x:1", "cpus": 2.5, "memory": 6 << 30, "network": False}
    async with opened(service.target, **options) as provider:
        machine = await provider.create(new_request())
        assert await say(provider, machine, "echo", "up") == "up\n"
        (vm,) = service.vms.values()
        asked = [vm.flags[flag] for flag in ("image", "cpu", "memory", "egress", "no_email")]
        assert asked == ["it's/x:1", 3, "6GB", "integrations", True]
        assert not machine.persistent
        await provider.destroy(machine)
        await provider.destroy(machine)
    assert not service.vms
    assert len(service.connections) == 2


async def test_a_named_vm_is_kept_and_found_again_with_its_files(service):
    async with opened(service.target, name="lab", cpus=4) as provider:
        first = await provider.create(new_request())
        await say(provider, first, "sh", "-c", "echo kept >note")
        await provider.pause(first)
        assert service.vms["lab"].status == "running"

        service.vms["lab"].status = "paused"
        second = await provider.create(new_request())
        assert await say(provider, second, "cat", "note") == "kept\n"
        assert first.persistent and second.persistent and service.made == 1
        assert [entry.machine for entry in await provider.list()] == [first]

        async with opened(service.target, name="lab", cpus=8) as larger:
            with pytest.raises(UsageError, match=r"lab exists.*another --name"):
                await larger.create(new_request())

        await provider.destroy(second)
        assert list(service.vms) == ["lab"]
        await provider.destroy(first)
        assert not service.vms


async def test_vms_that_are_not_fabrics_are_never_listed_or_deleted(service):
    service.add("blog", status="stopped")
    user = User()
    async with opened(service.target, user, name="blog") as named, opened(service.target) as provider:
        borrowed = await named.create(new_request())
        assert borrowed.persistent
        await named.destroy(Machine(borrowed.id))
        await named.destroy(borrowed)
        assert len(user.notices) == 1 and "ssh exe.dev rm blog" in user.notices[0]

        ours, theirs = [await provider.create(new_request()) for _ in range(2)]
        service.add("my-copy", service.vms[ours.handle["name"]].tags)
        teammates = service.vms[theirs.handle["name"]]
        teammates.tags = [tag + "x" if "owner" in tag else tag for tag in teammates.tags]
        assert [entry.machine for entry in await provider.list()] == [ours]
        for machine in (ours, theirs):
            await provider.destroy(Machine(machine.id))
    assert set(service.vms) == {"blog", "my-copy", teammates.name}


async def test_passing_faults_and_a_lost_reply_make_one_vm(service):
    service.faults, service.lost_create_replies = [None, "rate limit exceeded"], 1
    async with opened(service.target) as provider:
        machine = await provider.create(new_request())
        assert (service.made, service.faults, service.lost_create_replies) == (1, [], 0)
        service.faults = ["internal server error"] * 5
        with pytest.raises(TransientError, match="internal server error"):
            await provider.list()
        service.faults = [None]
        await provider.destroy(machine)
    assert not service.vms


async def test_an_interrupted_create_leaves_nothing(service):
    request, loop = new_request(), asyncio.get_running_loop()
    async with opened(service.target) as provider:
        creating = asyncio.ensure_future(provider.create(request))
        service.create_seconds, service.on_create = 0.3, lambda: loop.call_soon_threadsafe(creating.cancel)
        with pytest.raises(asyncio.CancelledError):
            await creating
        await provider.destroy(Machine(request.id))
    assert service.made == 1 and not service.vms


async def test_bad_input_is_named_and_leaves_nothing(service, tmp_path):
    make_key(tmp_path / "stranger")
    for options, kind, words in [
        ({"identity": str(tmp_path / "stranger")}, AuthError, r"Run `ssh exe.dev`.*--identity"),
        ({"image": UNKNOWN_IMAGE}, ProviderError, f"{UNKNOWN_IMAGE}.*--image"),
        ({"name": "limit-1"}, ProviderError, 'invalid VM name "limit-1". `ssh exe.dev help`'),
        ({"name": "--all"}, UsageError, "lower-case letters"),
        ({"name": "名前 x"}, UsageError, "lower-case letters"),
        ({"network": ("example.org",)}, UsageError, "--network list"),
        ({"gpu": "1"}, UsageError, "can't honour --gpu"),
        ({}, QuotaError, "maximum number of VMs"),
    ]:
        service.quota = 50 if options else 0
        with pytest.raises(kind, match=words):
            async with opened(service.target, **options) as provider:
                await provider.create(new_request())
    assert not service.made


async def test_it_is_usable_once_this_computer_has_logged_in(service, monkeypatch):
    monkeypatch.setenv("HOME", str(service.folder))
    async with opened(Target("exe")) as provider:
        assert provider.why_unusable() is None and await provider.list() == []

        ssh = service.folder / ".ssh"
        (ssh / "config").write_text(f"HostName 127.0.0.1\nPort {service.port}\n")
        subprocess.run(["ssh-keygen", "-H", "-f", ssh / "known_hosts"], check=True, capture_output=True)
        assert provider.why_unusable() is None
        (ssh / "known_hosts").unlink()
        with pytest.raises(AuthError, match=r"Run `ssh exe\.dev` once"):
            await provider.create(new_request())


def test_asking_whether_it_is_usable_imports_no_ssh_library(tmp_path):
    program = (
        "import sys; from fabric_kernel.config.target import Target\n"
        "from fabric_kernel.providers.exe import ExeProvider\n"
        "assert ExeProvider(Target('exe'), None).why_unusable() and 'asyncssh' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], env={"HOME": str(tmp_path)}, check=True)


async def test_a_paused_vm_comes_back_and_a_deleted_one_is_gone(service):
    async with opened(service.target) as provider:
        machine = await provider.create(new_request())
        for _ in range(2):
            await provider.pause(machine)
        assert [entry.status for entry in await provider.list()] == ["paused"]
        await provider.attach(machine)
        assert await say(provider, machine, "echo", "back") == "back\n"
        service.delete(machine.handle["name"])
        with pytest.raises(SandboxGoneError, match="deleted"):
            await provider.spawn(machine, ["true"])


async def test_the_link_mends_itself_until_the_vm_is_deleted(service):
    async with linked(service.target) as link:
        with link.channel(commands_requests.run, argv=["cat"]) as channel:
            assert await echoed(channel, b"before") == b"before"
            service.cut()
            assert await echoed(channel, b"after") == b"after"
            service.delete(*service.vms)
            with pytest.raises(SandboxGoneError, match="deleted"):
                await channel.result()
