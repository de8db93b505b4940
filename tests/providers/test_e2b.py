import time

import pytest

from fabric_kernel.providers import Request, run_to_end
from fabric_kernel.testing.machines import new_request
from tests.support.sdk_contract import SdkContract, say
from tests.support.standins.e2b import E2BStandIn


class TestE2B(SdkContract):
    name, stand_in, key_name = "e2b", E2BStandIn, "E2B_API_KEY"

    async def test_a_sandbox_is_private_and_not_kept_for_ever(self, create_with):
        wanted = (await create_with()).request
        assert wanted.template_id == "code-interpreter-v1"
        assert wanted.network.to_dict() == {"allowPublicTraffic": False}
        assert wanted.paused_retention_seconds == 7 * 24 * 3600

    async def test_options_reach_the_service(self, create_with):
        wanted = (await create_with(image="mine", cpus=1.5, memory=10**9, network=False)).request
        assert (wanted.template_id, wanted.cpu_count, wanted.memory_mb) == ("mine", 2, 1024)
        assert wanted.network.to_dict() == {"allowPublicTraffic": False, "denyOut": ["0.0.0.0/0"]}
        network = (await create_with(network=("*.example.org", "192.0.2.1"))).request.network
        assert (network.allow_out, network.deny_out) == (["*.example.org", "192.0.2.1/32"], ["0.0.0.0/0"])

    @pytest.mark.parametrize("hours", [1, 24])
    async def test_the_plans_limit_is_the_deadline_and_a_resume_moves_it(self, service, provider, hours):
        service.plan_hours = hours
        machine = await provider.create(Request(new_request().id, lease=48 * 3600))
        (sandbox,) = service.live
        assert machine.deadline == pytest.approx(sandbox.started + hours * 3600, abs=0.001)
        assert sandbox.expires == pytest.approx(machine.deadline, abs=1)
        first = machine.deadline
        service.expire()
        await provider.attach(machine)
        assert first < machine.deadline == pytest.approx(sandbox.started + hours * 3600, abs=0.001)

    async def test_a_plan_without_a_limit_keeps_the_short_lease(self, service, provider):
        service.plan_hours = 1000
        assert (await provider.create(new_request())).deadline is None
        assert service.live[0].expires < time.time() + 301

    async def test_a_start_on_a_paused_sandbox_resumes_it(self, service, provider, machine):
        service.expire()
        assert await say(provider, machine, "echo awake") == "awake"

    async def test_output_is_lossy_so_the_link_must_send_text(self, service, provider, machine):
        finished = await run_to_end(await provider.spawn(machine, ["printf", r"\377"]))
        assert finished.stdout.decode() == "\N{REPLACEMENT CHARACTER}"
        assert provider.text_only
