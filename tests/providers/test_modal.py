import asyncio
import subprocess
import sys
import time

import pytest

from fabric_kernel.config.images import default_image
from fabric_kernel.errors import SandboxGoneError, UsageError
from fabric_kernel.providers import Machine, Request
from fabric_kernel.testing.machines import new_request
from tests.support.sdk_contract import SdkContract, say
from tests.support.standins.modal import TOKEN_ID, ModalStandIn
from tests.support.standins.service import KEY

LIST_SANDBOXES = """
import asyncio, pathlib
from fabric_kernel.config.target import Target
from fabric_kernel.testing.machines import open_provider
print(asyncio.run(open_provider(Target("modal"), pathlib.Path()).list())[0].machine.id)
"""


class TestModal(SdkContract):
    name, stand_in, key_name = "modal", ModalStandIn, "MODAL_TOKEN_SECRET"

    async def test_a_lease_is_short_and_renewed(self, service, provider):
        kept, moved = await provider.create(new_request()), await provider.create(new_request())
        await provider.renew(kept, 600)
        await provider.renew(moved, 2)
        forgotten = await provider.create(Request(new_request().id, lease=1))
        while len(service.live) > 1:
            await asyncio.sleep(0.1)
        for machine in (moved, forgotten):
            with pytest.raises(SandboxGoneError, match="lease ran out"):
                await provider.attach(machine)
        assert await say(provider, kept, "echo alive") == "alive"

    async def test_the_fixed_timeout_is_the_deadline(self, service, provider, machine, create_with):
        assert machine.deadline == pytest.approx(service.live[0].expires, abs=30)
        assert time.time() + 23 * 3600 < machine.deadline <= service.live[0].expires
        assert (await create_with(ttl=3600)).request.timeout_secs == 3900
        service.expire()
        with pytest.raises(SandboxGoneError, match="time limit"):
            await provider.renew(machine, 300)

    async def test_options_reach_the_service(self, service, create_with):
        wanted = (await create_with(cpus=4, memory=8 << 30)).request
        assert (wanted.resources.milli_cpu, wanted.resources.memory_mb) == (2000, 8192)
        assert service.images[wanted.image_id] == [f"FROM {default_image()}", "ENTRYPOINT []"]
        assert not wanted.open_ports.ports
        closed = (await create_with(network=False)).request.network_access
        assert closed.network_access_type == closed.BLOCKED
        listed = (await create_with(network=("example.org", "192.0.2.1"))).request.outbound_policy
        domains, cidrs, rest = listed.routes
        assert (domains.tls.domains, cidrs.ip.cidrs) == (["example.org"], ["192.0.2.1/32"])
        assert "block" in str(rest).lower()

    async def test_a_gpu_sandbox_works_through_the_older_api(self, service, provider, create_with):
        with pytest.raises(UsageError, match="--gpu T4"):
            await create_with(gpu="2")
        sandbox = await create_with(gpu="H100:2")
        gpus = sandbox.request.resources.gpu_config
        assert (gpus.gpu_type, gpus.count, service.calls["SandboxCreate"]) == ("H100", 2, 1)
        (entry,) = await provider.list()
        await provider.renew(entry.machine, 300)
        assert await say(provider, entry.machine, "echo up") == "up"
        await provider.destroy(Machine(entry.machine.id))
        assert not service.live

    async def test_the_login_of_modal_setup_is_enough(self, service, machine, monkeypatch, tmp_path):
        login = f'[mine]\ntoken_id = "{TOKEN_ID}"\ntoken_secret = "{KEY}"\nactive = true\n'
        (service.folder / "modal.toml").write_text(login)
        with monkeypatch.context() as patch:
            patch.delenv("MODAL_TOKEN_ID")
            patch.delenv("MODAL_TOKEN_SECRET")
            listed = subprocess.check_output([sys.executable, "-c", LIST_SANDBOXES], cwd=tmp_path, text=True)
        assert listed.strip() == machine.id
