import asyncio
import json
import os
import time

import pytest

from fabric_kernel.errors import AuthError, ProviderError, SandboxGoneError
from fabric_kernel.providers import Machine, Request
from fabric_kernel.testing.machines import new_request, open_provider
from tests.support.notebook import until
from tests.support.sdk_contract import FileCallsContract, SdkContract
from tests.support.short_contract import PausingContract, ShortContract, borrowed
from tests.support.standins.azure import TOKEN, ContainerAppsStandIn, ContainerInstancesStandIn


class AzureContract(
    ShortContract,
    borrowed(
        SdkContract,
        "test_a_quota_is_named",
        "test_an_unknown_image_is_named_and_leaves_nothing",
        "test_the_list_has_every_page_and_only_this_owners_sandboxes",
    ),
):
    key_name = "AZURE_CLIENT_SECRET"

    async def test_a_wrong_place_is_named(self, service, provider, monkeypatch):
        monkeypatch.setenv("AZURE_RESOURCE_GROUP", "other")
        with pytest.raises(ProviderError, match=r"could not be found.*AZURE_RESOURCE_GROUP"):
            await provider.create(new_request())
        monkeypatch.setenv("AZURE_REGION", "elsewhere.invalid/")
        assert "AZURE_REGION is not a name" in provider.why_unusable()


class TestContainerApps(
    AzureContract,
    PausingContract,
    borrowed(SdkContract, "test_a_lease_is_short_and_renewed"),
    borrowed(FileCallsContract, "test_an_endless_file_is_not_read_to_its_end"),
):
    name, stand_in = "azure-container-apps", ContainerAppsStandIn

    async def test_options_reach_the_service(self, create_with):
        wanted = (await create_with(memory=4 << 30, network=("example.org",))).request
        assert wanted["resources"] == {"cpu": "2000m", "memory": "4096Mi"}
        rules = [{"pattern": "example.org", "action": "Allow"}]
        assert wanted["egressPolicy"] == {"defaultAction": "Deny", "hostRules": rules}

    @pytest.mark.parametrize("is_job", [False, True])
    async def test_only_a_jobs_sandbox_is_kept_for_good(self, service, provider, is_job):
        await provider.create(Request(new_request().id, is_job=is_job))
        assert service.live[0].is_deleted_in_time != is_job

    async def test_without_a_secret_only_the_azure_cli_is_asked(self, service, target, monkeypatch, tmp_path):
        monkeypatch.delenv("AZURE_CLIENT_SECRET")
        path = os.environ["PATH"]
        monkeypatch.setenv("PATH", str(tmp_path))
        provider = open_provider(target, tmp_path)
        assert "az login" in provider.why_unusable()

        monkeypatch.setenv("PATH", f"{tmp_path}:{path}")
        (az := tmp_path / "az").write_text("#!/bin/sh\necho \"Please run 'az login'\" >&2; exit 1")
        az.chmod(0o755)
        try:
            with pytest.raises(AuthError, match="Run `az login`"):
                await provider.list()
            az.write_text(
                f"#!/bin/sh\necho '{json.dumps({'accessToken': TOKEN, 'expires_on': time.time() + 999})}'"
            )
            assert await provider.list() == []
        finally:
            await provider.close()


class TestContainerInstances(AzureContract):
    name, stand_in = "azure-container-instances", ContainerInstancesStandIn

    async def test_options_reach_the_service(self, create_with):
        group = (await create_with(image="mine:1", cpus=2, memory=1500 << 20)).request["properties"]
        container = group["containers"][0]["properties"]
        assert (container["image"], container["resources"]) == (
            "mine:1",
            {"requests": {"cpu": 2, "memoryInGB": 1.5}},
        )
        assert "ipAddress" not in group

    @pytest.mark.parametrize("fault", ["refuses_storage", "fails_to_mount", "refuses_volumes"])
    async def test_a_job_that_gets_no_share_runs_without_one(self, service, provider, fault):
        setattr(service, fault, True)
        provider.host.reporter.notice = (told := []).append
        machine = await provider.create(Request(new_request().id, is_job=True))
        assert "no file share" in told[0] and not provider.keeps_results(machine)
        assert len(service.live) == 1 and not service.shares

    async def test_a_jobs_share_goes_with_a_failed_start_or_a_listed_group(self, service, provider):
        service.quota, request = 0, Request(new_request().id, is_job=True)
        with pytest.raises(ProviderError, match="quota"):
            await provider.create(request)
        await provider.destroy(Machine(request.id))
        assert not service.shares
        service.quota = 1
        await provider.create(request)
        await provider.destroy((await provider.list())[0].machine)
        assert not (service.shares or service.live)

    async def test_a_share_that_cannot_be_deleted_keeps_no_container(self, service, provider):
        machine = await provider.create(Request(new_request().id, is_job=True))
        service.refuses_storage, provider.host.reporter.notice = True, (told := []).append
        await provider.destroy(machine)
        assert not service.live and f"share {machine.id} may be left" in told[0]

    async def test_the_container_stops_when_its_lease_runs_out(self, service, provider):
        machine = await provider.create(Request(new_request().id, lease=3600))
        try:
            await provider.renew(machine, 1)
        except ProviderError:
            assert not service.live  # On a busy computer, the lease may end before the reply comes.
        await asyncio.to_thread(until, lambda: not service.live)
        assert [entry.status for entry in await provider.list()] == ["stopped"]
        with pytest.raises(SandboxGoneError, match="lease"):
            await provider.attach(machine)
