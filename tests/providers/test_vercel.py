import time

import pytest

from fabric_kernel.errors import ProviderError
from fabric_kernel.providers import Request
from fabric_kernel.testing.machines import new_request
from tests.support.sdk_contract import FileCallsContract
from tests.support.standins.vercel import VercelStandIn

HOBBY, PRO = 45 * 60, 24 * 3600


class TestVercel(FileCallsContract):
    name, stand_in, key_name = "vercel", VercelStandIn, "VERCEL_TOKEN"

    async def test_options_reach_the_service(self, create_with):
        wanted = (await create_with(image="mine:1", memory=5 << 30, network=False)).request
        assert (wanted["image"], wanted["resources"]) == ("mine:1", {"vcpus": 4})
        assert (wanted["networkPolicy"], wanted["persistent"]) == ({"mode": "deny-all"}, False)
        assert "ports" not in wanted
        listed = (await create_with(network=("example.org", "192.0.2.0/24"))).request["networkPolicy"]
        assert listed == {"allow": {"example.org": []}, "subnets": {"allow": ["192.0.2.0/24"]}}

    @pytest.mark.parametrize("plan", [HOBBY, PRO])
    async def test_the_plans_limit_is_known_in_time_to_warn(self, service, provider, machine, plan):
        service.plan_seconds = plan
        (sandbox,) = service.live
        sandbox.started -= 31 * 60
        machine.handle["started"] -= 31 * 60
        await provider.renew(machine, 300)
        assert machine.deadline == pytest.approx(sandbox.started + plan, abs=30)
        assert time.time() + 300 < sandbox.expires < time.time() + 16 * 60

    @pytest.mark.parametrize("plan", [HOBBY, PRO])
    async def test_a_lease_past_the_plans_limit_is_cut_to_it(self, service, provider, plan):
        service.plan_seconds = plan
        machine = await provider.create(Request(new_request().id, lease=48 * 3600))
        (sandbox,) = service.live
        assert sandbox.timeout_ms == plan * 1000
        assert sandbox.expires - 30 < machine.deadline <= sandbox.expires

    async def test_a_stopped_sandbox_is_listed_until_it_is_destroyed(self, service, provider, machine):
        service.expire()
        assert [entry.status for entry in await provider.list()] == ["stopped"]
        await provider.destroy(machine)
        assert not await provider.list()

    async def test_a_wrong_project_is_named(self, service, provider, monkeypatch):
        monkeypatch.setenv("VERCEL_PROJECT_ID", "prj_other")
        with pytest.raises(ProviderError, match=r"Project not found.*VERCEL_PROJECT_ID"):
            await provider.create(new_request())
