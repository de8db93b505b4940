"""Cloudflare passes the whole contract for the transport through a terminal."""

import asyncio

import pytest

from fabric_kernel.errors import ProviderError, QuotaError
from fabric_kernel.testing import ProviderContract
from fabric_kernel.testing.machines import echo, new_request
from tests.support.notebook import until
from tests.support.sdk_contract import SdkContract
from tests.support.short_contract import ServiceContract, borrowed
from tests.support.standins.cloudflare import CloudflareStandIn
from tests.support.standins.machines import FakeMachine


class TestCloudflare(
    ServiceContract,
    borrowed(SdkContract, "test_a_cut_stream_never_skips_or_repeats_output"),
    ProviderContract,
):
    name, stand_in, key_name = "cloudflare", CloudflareStandIn, "CLOUDFLARE_SANDBOX_API_KEY"

    async def test_a_terminal_shows_nothing_of_what_it_carries_and_ends_with_its_process(
        self, service, provider, machine, monkeypatch
    ):
        monkeypatch.setattr("fabric_kernel.providers.sdk.process.GRACE_SECONDS", 60)
        process = await provider.spawn(machine, ["cat"])
        assert await echo(process, b"a private result") == b"a private result"
        (terminal,) = service.sessions.values()
        await process.close()
        assert b"private" not in terminal.printed
        await asyncio.to_thread(until, lambda: not service.live[0].machine.processes())

    async def test_an_image_without_python_is_named(self, service, provider, machine, monkeypatch, tmp_path):
        for program in ("sh", "setsid"):
            (tmp_path / program).symlink_to(f"/usr/bin/{program}")
        monkeypatch.setattr(FakeMachine, "env", service.live[0].machine.env | {"PATH": str(tmp_path)})
        with pytest.raises(ProviderError, match=r"needs Python 3\.10 or newer in its image"):
            await provider.spawn(machine, ["true"])

    async def test_a_full_worker_is_named(self, service, provider):
        service.quota = 0
        with pytest.raises(QuotaError, match="max_instances"):
            await provider.create(new_request())

    async def test_the_key_goes_only_to_a_safe_address_from_the_environment(
        self, service, provider, monkeypatch, tmp_path
    ):
        (tmp_path / ".env").write_text(f"CLOUDFLARE_SANDBOX_WORKER_URL={service.url}\n")
        for url in ("", "http://worker.invalid", "http://localhost.invalid"):
            monkeypatch.setenv("CLOUDFLARE_SANDBOX_WORKER_URL", url)
            assert "https://" in provider.why_unusable()
