import pytest

from fabric_kernel.config.target import Target
from fabric_kernel.errors import SandboxGoneError, UnavailableError, UsageError
from fabric_kernel.testing import ProviderContract
from tests.support.cli_providers import Starter, destroy_after_a_killed_host, is_live
from tests.support.standins.programs import Program


class TestSmolvm(Starter, ProviderContract):
    @pytest.fixture
    def program(self, tmp_path_factory, monkeypatch):
        program = Program.install("smolvm", tmp_path_factory.mktemp("smolvm"), monkeypatch)
        yield program
        program.delete_all()

    @pytest.fixture
    def target(self, request):
        if not is_live("smolvm", request):
            request.getfixturevalue("program")
        return Target("smolvm")

    async def test_a_vm_gets_its_options_and_a_stopped_one_is_gone(self, program, start):
        sandbox = await start(image="python", cpus=2.0, memory=1 << 30, network=("example.org", "10.0.0.1"))
        wanted = {"image": "python:3.12", "cpus": 2, "mem": 1024, "net": True}
        wanted |= {"allow_host": ["example.org"], "allow_cidr": ["10.0.0.1/32"]}
        assert program.records()[sandbox.machine.id].items() >= wanted.items()
        assert await sandbox.through_link("echo linked") == "linked"
        program.update(sandbox.machine.id, state="stopped")
        with pytest.raises(SandboxGoneError, match="has stopped"):
            await sandbox.sh("true")

        offline = await start(network=False)
        assert not program.records()[offline.machine.id]["net"]

    async def test_failures_are_named_and_leave_nothing(self, program, start, provider, tmp_path):
        with pytest.raises(UsageError, match="no wildcards"):
            await start(network=("*.a.io",))
        program.set("complaint", "Error: /dev/kvm: No such file or directory")
        with pytest.raises(UnavailableError, match="hardware virtualization"):
            await start()
        assert not await destroy_after_a_killed_host(provider, "create", tmp_path)
