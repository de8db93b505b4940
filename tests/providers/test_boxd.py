import time

import pytest

from fabric_kernel.errors import ProviderError, UsageError
from fabric_kernel.providers import Request
from fabric_kernel.testing.machines import new_request
from tests.support.sdk_contract import SdkContract, say
from tests.support.standins.boxd import BoxdStandIn


class TestBoxd(SdkContract):
    name, stand_in, key_name = "boxd", BoxdStandIn, "BOXD_API_KEY"

    async def test_a_vm_is_private_and_not_kept_for_ever(self, create_with):
        sandbox = await create_with()
        assert sandbox.request.isolated and sandbox.request.config.idle_ignore_outbound
        assert sandbox.request.config.network.HasField("ssh") and not sandbox.request.config.network.ssh
        assert (sandbox.public_port, sandbox.bot_protection, sandbox.egress) == ("9", "on", [])
        assert sandbox.request.delete_after_secs == 300
        assert sandbox.delete_at == pytest.approx(time.time() + 300 + 24 * 3600, abs=60)

    async def test_options_reach_the_service(self, create_with):
        sandbox = await create_with(image="mine", cpus=1, memory=9 << 30, network=False)
        assert (sandbox.request.image_ref, sandbox.request.config.vcpu, sandbox.egress) == (
            "mine",
            4,
            ["none"],
        )
        sandbox = await create_with(network=("*.example.org", "192.0.2.1"))
        assert sandbox.egress == ["*.example.org", "192.0.2.1/32"]

    async def test_what_boxd_lacks_is_refused_before_any_call(self, service, create_with):
        with pytest.raises(UsageError, match="8 CPUs and 32G"):
            await create_with(memory=33 << 30)
        with pytest.raises(UsageError, match="IPv6"):
            await create_with(network=("2001:db8::/32",))
        assert not service.calls

    async def test_a_vm_that_fails_to_boot_is_not_retried(self, service, create_with):
        with pytest.raises(ProviderError, match=r"could not start.*failed"):
            await create_with(image="unbootable")
        assert service.calls["CreateVm"] == 1

    async def test_a_jobs_vm_hibernates_but_is_never_deleted(self, service, provider):
        await provider.create(Request(new_request().id, is_job=True))
        assert service.live[0].expires and not service.live[0].delete_at

    async def test_renewing_restarts_the_idle_clock(self, service, provider, machine):
        service.live[0].reached -= 200
        await provider.renew(machine, 300)
        assert service.live[0].expires == pytest.approx(time.time() + 300, abs=60)

    @pytest.mark.parametrize("sleep", ["hibernated", "suspended"])
    async def test_a_start_on_a_sleeping_vm_wakes_it(self, service, provider, machine, sleep):
        service.live[0].sleep = sleep
        service.expire()
        assert await say(provider, machine, "echo awake") == "awake"
