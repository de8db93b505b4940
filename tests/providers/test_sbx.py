import time

import pytest

from fabric_kernel.config.target import Target
from fabric_kernel.errors import AuthError, ProviderError, SandboxGoneError
from fabric_kernel.providers import Request
from fabric_kernel.testing import ProviderContract
from fabric_kernel.testing.machines import new_request, open_provider
from tests.support.cli_providers import Starter, destroy_after_a_killed_host, is_live
from tests.support.standins.programs import Program
from tests.support.standins.sbx_cli import UNKNOWN_TEMPLATE


class TestSbx(Starter, ProviderContract):
    @pytest.fixture
    def program(self, tmp_path_factory, monkeypatch):
        program = Program.install("sbx", tmp_path_factory.mktemp("sbx"), monkeypatch)
        yield program
        program.delete_all()

    @pytest.fixture
    def target(self, request):
        if not is_live("sbx", request):
            request.getfixturevalue("program")
        return Target("sbx")

    async def test_a_local_sandbox_gets_its_options_and_stays_up(self, program, start, shown):
        sandbox = await start(
            image="my/template:1", cpus=2.0, memory=4 << 30, network=("example.org", "*.a.io")
        )
        ((name, record),) = program.records().items()
        wanted = {
            "template": "my/template:1",
            "cpus": 2,
            "memory": "4096m",
            "skills": "off",
            "detached": True,
        }
        assert record.items() >= (wanted | {"allow_network": ["example.org", "*.a.io"]}).items()
        assert "deny-all" in shown and not sandbox.provider.billed
        assert await sandbox.through_link("echo linked") == "linked"

        program.update("fab-00000000-teammate", cloud=False, status="running")
        program.update(name, status="stopped")
        program.set("old_format", True)
        assert [(row.machine.id, row.status) for row in await sandbox.provider.list()] == [
            (sandbox.machine.id, "stopped")
        ]
        await sandbox.provider.attach(sandbox.machine)
        assert program.records()[name]["status"] == "running"

    async def test_a_cloud_sandbox_is_made_once_and_leased_up_to_its_ceiling(self, program, start):
        program.set("lose_reply", True)
        sandbox = await start(cloud=True, network=False)
        ((name, record),) = program.records().items()
        assert sandbox.provider.billed and sandbox.provider.leased
        assert (record["ttl"], record["deny_network"]) == ("300s", ["**"])
        assert sandbox.machine.deadline == pytest.approx(time.time() + 24 * 3600, abs=60)
        for asked, granted in ((1200, 1200), (1200, 1200), (10**6, 24 * 3600)):
            await sandbox.provider.renew(sandbox.machine, asked)
            assert program.records()[name]["expires"] == pytest.approx(time.time() + granted, abs=60)
        program.delete(name)
        with pytest.raises(SandboxGoneError):
            await sandbox.provider.renew(sandbox.machine, 300)

    @pytest.mark.parametrize("can_resume", [True, False])
    async def test_a_jobs_cloud_sandbox_is_only_stopped_at_its_limit(self, program, tmp_path, can_resume):
        program.set("cannot_resume", not can_resume)
        provider = open_provider(Target("sbx", cloud=True), tmp_path)
        machine = await provider.create(Request(new_request().id, is_job=True))
        (record,) = program.records().values()
        assert (record["on_timeout"] == "stop") == provider.keeps_results(machine) == can_resume

    async def test_failures_are_named_and_leave_nothing(self, program, start, provider, tmp_path):
        with pytest.raises(ProviderError, match=f"{UNKNOWN_TEMPLATE} not found. Check --image"):
            await start(image=UNKNOWN_TEMPLATE)
        assert not await destroy_after_a_killed_host(provider, "create", tmp_path)
        program.set("complaint", "ERROR: not authenticated")
        with pytest.raises(AuthError, match="Run `sbx login`"):
            await provider.create(new_request())
