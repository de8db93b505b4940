"""Azure Container Apps sandboxes: microVMs that run one-shot commands, and are suspended when idle."""

from __future__ import annotations

import importlib
import math
import shlex
from collections.abc import Sequence
from typing import Any

from fabric_kernel.errors import ProviderError, UsageError
from fabric_kernel.providers.azure.account import AzureProvider
from fabric_kernel.providers.contract import Listing, Machine, Process, Request
from fabric_kernel.providers.file_calls import FileCalls, read_up_to
from fabric_kernel.providers.processes import Finished
from fabric_kernel.providers.sdk import PAUSED_RETENTION
from fabric_kernel.providers.transports import spawn_by_commands

_MIB_PER_CPU = 2048
_ASLEEP = ("Stopping", "Stopped", "Suspended", "Idle")
_ENDED = ("Deleting", "Failed")
_STATUSES = {"Running": "running", **dict.fromkeys(_ASLEEP, "paused"), **dict.fromkeys(_ENDED, "stopped")}


class ContainerAppsProvider(AzureProvider, FileCalls):
    name = "azure-container-apps"
    summary = "Azure Container Apps sandboxes"
    sdk_module = "azure.containerapps.sandbox"
    settings = (*AzureProvider.settings, "AZURE_SANDBOX_GROUP")
    options = frozenset({"image", "cpus", "memory", "network"})
    leased = pausable = True

    def check_options(self) -> None:
        super().check_options()
        if self.allow_list[1]:
            raise UsageError(f"{self.name} takes only domains in --network. Leave out the addresses.")

    def _new_client(self, credential: Any, endpoint: str | None) -> Any:
        subscription, group, region, sandbox_group = map(self.key, self.settings)
        return importlib.import_module(f"{self.sdk_module}.aio").SandboxGroupClient(
            endpoint or self.sdk.endpoint_for_region(region),
            credential,
            subscription_id=subscription,
            resource_group=group,
            sandbox_group=sandbox_group,
            retry_total=0,
        )

    def _sandbox(self, machine: Machine) -> Any:
        return self.client.get_sandbox_client(machine.handle["id"])

    async def _create(self, request: Request) -> Machine:
        earlier = await self._find(self.tags(request.id))
        try:
            sandbox_id = earlier[0].machine.handle["id"] if earlier else await self._boot(request)
            machine = self.made(request, sandbox_id)
            await self._sandbox(machine).wait_for_running(poll_interval=1)
        except RuntimeError as error:
            raise ProviderError(f"Azure could not start the sandbox: {self.detail(error)}.") from None
        machine.handle["is_job"] = request.is_job
        await self._renew(machine, math.ceil(request.lease))
        await self._delete_twins(machine)
        return machine

    async def _delete_twins(self, machine: Machine) -> None:
        """The SDK's HTTP library repeats a PUT whose reply was lost, and each one makes a sandbox."""
        for found in await self._find(self.tags(machine.id)):
            if found.machine.handle["id"] != machine.handle["id"]:
                await self._sandbox(found.machine).delete()

    async def _boot(self, request: Request) -> str:
        cpus = self.target.cpus or (self.memory_mib or _MIB_PER_CPU) / _MIB_PER_CPU
        rules = [self.sdk.EgressHostRule(domain) for domain in self.allow_list[0]]
        try:
            starting = await self.client.begin_create_sandbox(
                disk=self.target.image or "python",
                cpu=f"{math.ceil(cpus * 1000)}m",
                memory=f"{self.memory_mib or math.ceil(cpus * _MIB_PER_CPU)}Mi",
                auto_suspend_seconds=math.ceil(request.lease),
                labels=self.tags(request.id),
                egress_policy=None if self.network_is_open else self.sdk.EgressPolicy("Deny", rules),
                polling_interval=1,
            )
        except Exception as error:
            if self._status_of(error) in (400, 404) and "image" in str(error).lower():
                fix = "--image takes a name from `aca sandboxgroup disk list-public`."
                raise self.unknown_image(self.target.image or "python", error, fix) from None
            raise
        return str((await starting.result()).sandbox_id)

    async def _attach(self, machine: Machine) -> None:
        if (state := (await self._sandbox(machine).get()).state) in _ENDED:
            raise self.gone(f"its state is '{state}'")
        if state != "Running":
            await self._sandbox(machine).ensure_running()

    async def _spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        async def run(command: Sequence[str]) -> Finished:
            result = await self._sandbox(machine).exec(shlex.join(command))
            return Finished(result.exit_code, result.stdout.encode(), result.stderr.encode())

        return await spawn_by_commands(run, argv, self.target)

    async def write_file(self, machine: Machine, path: str, data: bytes) -> None:
        await self._call_on(machine, lambda found: self._sandbox(found).write_file(path, data), delays=())

    async def read_file(self, machine: Machine, path: str, limit: int) -> bytes:
        async def read(found: Machine) -> bytes:
            from azure.core.rest import HttpRequest

            # The SDK's own `read_file` would read an endless file to its end.
            sandbox = self._sandbox(found)
            url, query = (
                f"{sandbox._endpoint}{sandbox._sbx_path}/files",
                {"api-version": sandbox._api_version},
            )
            request = HttpRequest("GET", url, params={"path": path, **query})
            async with await sandbox._send_request(request, stream=True) as response:
                return await read_up_to(response.iter_bytes(), limit)

        return await self._call_on(machine, read, delays=())

    async def _find(self, tags: dict[str, str]) -> Sequence[Listing]:
        return [
            self.listing(each.labels, {"id": each.id}, _STATUSES.get(each.state, "starting"))
            async for each in self.client.list_sandboxes(labels=tags)
            if tags.items() <= each.labels.items() and each.state != "Deleting"
        ]

    async def _renew(self, machine: Machine, seconds: int) -> None:
        # The link's own commands restart the idle clock.
        suspend = self.sdk.AutoSuspendPolicy(enabled=True, interval=seconds, mode="Memory")
        delete = self.sdk.AutoDeletePolicy(
            enabled=not machine.handle.get("is_job"), delete_interval_seconds=PAUSED_RETENTION
        )
        await self._sandbox(machine).set_lifecycle_policy(self.sdk.LifecyclePolicy(suspend, delete))

    async def _pause(self, machine: Machine) -> None:
        if (await self._sandbox(machine).get()).state not in _ASLEEP:
            await self._sandbox(machine).stop()

    async def _destroy(self, machine: Machine) -> None:
        await self._delete_twins(machine)
        await self._sandbox(machine).delete()
