import asyncio

import pytest

from fabric_kernel.config.images import default_image
from fabric_kernel.errors import ProviderError, TransientError
from fabric_kernel.providers import Machine
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.testing.machines import new_request
from tests.support.sdk_contract import FileCallsContract, say
from tests.support.standins.daytona import DaytonaStandIn
from tests.support.standins.service import UNKNOWN_IMAGE


class TestDaytona(FileCallsContract):
    name, stand_in, key_name = "daytona", DaytonaStandIn, "DAYTONA_API_KEY"

    async def test_an_image_is_imported_once_even_by_two_at_a_time(self, service, create_with):
        await asyncio.gather(create_with(), create_with())
        pulls = service.calls["pull_image"]
        await create_with()
        assert service.calls["pull_image"] == pulls
        await create_with(image="node")
        assert [image["source"]["ref"] for image in service.images.values()] == [default_image(), "node:22"]

    async def test_a_failed_import_does_not_keep_the_name(self, service, create_with):
        with pytest.raises(ProviderError, match="manifest unknown"):
            await create_with(image=UNKNOWN_IMAGE)
        assert not service.images

    async def test_options_reach_the_service(self, create_with):
        wanted = (await create_with(cpus=4, memory=8 << 30)).request
        assert (wanted["cpu"], wanted["memory_mib"]) == (2, 8192)
        assert not wanted.keys() & {"ports", "network_policy"}
        closed = (await create_with(network=False)).request["network_policy"]
        assert closed["block_all"] and not closed.get("allow_cidrs") and not closed.get("allow_domains")
        listed = (await create_with(network=("example.org", "192.0.2.0/24"))).request["network_policy"]
        assert (listed["allow_domains"], listed["allow_cidrs"]) == (["example.org"], ["192.0.2.0/24"])

    async def test_a_create_that_never_answers_is_found_despite_the_searchs_lag(self, service, provider):
        service.lost_create_replies, service.search_lag = 1000, 4.5
        request = new_request()
        with pytest.raises(TransientError):
            await provider.create(request)
        await provider.destroy(Machine(request.id))
        assert len(service.boxes) == 1 and not service.live

    @pytest.mark.parametrize("when", ["reply", "later"])
    async def test_a_failed_start_is_deleted_despite_the_searchs_lag(self, service, provider, when):
        service.start_fails, service.search_lag = when, 600
        request = new_request()
        with pytest.raises(ProviderError, match="could not start"):
            await provider.create(request)
        await provider.destroy(Machine(request.id))
        assert len(service.boxes) == 1 and not service.live

    async def test_a_conflict_while_renewing_is_not_taken_for_the_end(self, service, provider, machine):
        service.faults = [409]
        await provider.renew(machine, 1200)
        assert service.live[0].policy["timeout_seconds"] == 1200

    async def test_evicted_output_ends_the_process(self, service, provider, machine):
        service.evicts_output = True
        process = await provider.spawn(machine, ["sh", "-c", "echo lost; sleep 0.1; echo after"])
        assert await process.read() == b""
        with pytest.raises(TransientError):
            await process.wait()
        await process.close()

    async def test_a_start_on_a_paused_sandbox_resumes_it(self, service, provider, machine):
        service.expire()
        assert await say(provider, machine, "echo awake") == "awake"

    async def test_free_memory_is_what_it_can_grow_to(self, service, target, folder):
        service.memory_max_mib = 1 << 30
        sandbox = await startup.create(HostSession(folder, Reporter()), target, kernel=False)
        try:
            assert await sandbox.free_memory() == 1 << 50
        finally:
            await sandbox.discard()
