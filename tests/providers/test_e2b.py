import asyncio
import time

import pytest

from fabric_kernel.config.images import default_image
from fabric_kernel.errors import ProviderError, SandboxGoneError, TransientError
from fabric_kernel.link import bootstrap
from fabric_kernel.providers import Request, run_to_end
from fabric_kernel.testing.machines import new_request
from tests.support.sdk_contract import FileCallsContract, say, through_cat
from tests.support.standins.e2b import E2BStandIn
from tests.support.standins.service import UNKNOWN_IMAGE


class TestE2B(FileCallsContract):
    name, stand_in, key_name = "e2b", E2BStandIn, "E2B_API_KEY"

    async def test_a_sandbox_is_private_and_not_kept_for_ever(self, create_with):
        wanted = (await create_with()).request
        assert wanted.template_id == "code-interpreter-v1"
        assert wanted.network.to_dict() == {"allowPublicTraffic": False}
        assert wanted.paused_retention_seconds == 7 * 24 * 3600

    async def test_options_reach_the_service(self, create_with):
        wanted = (await create_with(image="mine", network=False)).request
        assert wanted.template_id == "mine"
        assert wanted.network.to_dict() == {"allowPublicTraffic": False, "denyOut": ["0.0.0.0/0"]}
        network = (await create_with(network=("*.example.org", "192.0.2.1"))).request.network
        assert (network.allow_out, network.deny_out) == (["*.example.org", "192.0.2.1/32"], ["0.0.0.0/0"])

    async def test_a_size_gets_a_template_that_is_built_once(self, service, create_with):
        async def template(**options):
            return service.templates[(await create_with(**options)).request.template_id]

        for _ in range(2):
            built = await template(cpus=2.5, memory=8 * 10**9)
            assert (built["from"], built["size"]) == (default_image(), {"cpuCount": 4, "memoryMB": 7680})
        assert service.calls["request_build"] == 1

        built = await template(image="mine", memory=4 << 30)
        assert (built["from"], built["size"]) == ("mine", {"cpuCount": 2, "memoryMB": 4096})
        service.add_template("mine", cpuCount=2, memoryMB=2048)
        assert await template(image="mine", memory=4 << 30) is not built

        service.add_template("mine", cpuCount=2, memoryMB=2048, maxMemoryMB=8192)
        wanted = (await create_with(image="mine", memory=4 << 30)).request
        assert (wanted.template_id, wanted.memory_mb) == ("mine", 4096)

    async def test_a_template_that_cannot_be_built_is_explained(self, service, create_with):
        with pytest.raises(ProviderError, match=r"can't be higher than 8.*your plan"):
            await create_with(cpus=64)
        with pytest.raises(ProviderError, match=r"base template not found.*Check --image"):
            await create_with(image=UNKNOWN_IMAGE, cpus=4)
        assert not service.live

    async def test_a_stdin_that_fails_without_a_word_is_tried_again_but_not_for_ever(
        self, service, provider, machine, monkeypatch
    ):
        service.refused_inputs = 1
        monkeypatch.setattr(bootstrap, "_GREETING_SECONDS", (0.5, 60))
        await through_cat(provider, machine, b"there")
        assert not service.refused_inputs
        service.refused_inputs = 2
        monkeypatch.setattr(bootstrap, "_GREETING_SECONDS", (0.2, 0.2))
        with pytest.raises(TransientError, match="does not answer"):
            await through_cat(provider, machine)

    async def test_a_sandbox_that_hung_is_rebooted_with_its_files(self, service, provider, machine):
        await say(provider, machine, "echo kept > result")
        service.hang_and_pause()
        await provider.attach(machine)
        assert await say(provider, machine, "cat result") == "kept"

        service.reboots = False
        service.hang_and_pause()
        with pytest.raises(SandboxGoneError, match="refuses to resume or reboot"):
            await provider.attach(machine)
        await provider.destroy(machine)
        assert not service.live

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

    async def test_http2_is_not_offered_since_its_one_connection_outlives_a_network(
        self, service, provider, monkeypatch
    ):
        hello = asyncio.get_running_loop().create_future()

        async def listen(reader, writer):
            greeting = await reader.readexactly(int.from_bytes((await reader.readexactly(5))[3:]))
            writer.close()
            if not hello.done():
                hello.set_result(greeting)

        async with await asyncio.start_server(listen, "127.0.0.1", 0) as server:
            monkeypatch.setenv("E2B_API_URL", f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            listing = asyncio.create_task(provider.list())
            assert b"\x02h2\x08http/1.1" not in await hello
            listing.cancel()
            await asyncio.wait([listing])
