"""Azure Container Instances: containers that offer only a terminal, and stop when their lease runs out."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any

from fabric_kernel.config.images import default_image
from fabric_kernel.errors import FabricError, ProviderError, SandboxGoneError, TransientError
from fabric_kernel.providers.azure.account import AzureProvider
from fabric_kernel.providers.azure.shares import Shares
from fabric_kernel.providers.contract import PARKING_FOLDER, Listing, Machine, Process, Request
from fabric_kernel.providers.lease_file import HOLD_LEASE, LEASE_COMMAND, renew_lease
from fabric_kernel.providers.transports import spawn_in_terminal
from fabric_kernel.providers.transports.websocket import WebSocketTerminal

_CONTAINER = "sandbox"
_DEFAULT_MEMORY = 2 << 30
_START_SECONDS = 1800
_STATUSES = {"Running": "running", **dict.fromkeys(("Succeeded", "Stopped", "Failed"), "stopped")}


class ContainerInstancesProvider(AzureProvider):
    name = "azure-container-instances"
    summary = "Azure Container Instances"
    sdk_module = "azure.mgmt.containerinstance.aio"
    options = frozenset({"image", "cpus", "memory"})
    leased = True
    lease_command = LEASE_COMMAND

    def _new_client(self, credential: Any, endpoint: str | None) -> Any:
        subscription = self.key("AZURE_SUBSCRIPTION_ID")
        return self.sdk.ContainerInstanceManagementClient(credential, subscription, endpoint, retry_total=0)

    def _place(self, machine: Machine) -> tuple[str, str]:
        return self.key("AZURE_RESOURCE_GROUP"), machine.handle["id"]

    @property
    def _shares(self) -> Shares:
        return Shares(self.client, *map(self.key, self.settings))

    async def _create(self, request: Request) -> Machine:
        machine = self.made(request, request.id)
        has_share = request.is_job and await self._start_with_share(machine, request)
        if not (has_share or await self._start(machine, request, None)):
            raise ProviderError(
                f"Azure could not start a container of '{self._image}'. Check that the image has `sh`."
            )
        return machine

    @property
    def _image(self) -> str:
        return self.target.image or default_image()

    async def _start_with_share(self, machine: Machine, request: Request) -> bool:
        """Whatever fails here, the job may run without one. If the share was not why, that fails too."""
        self._unfinished[machine.id]["has_volume"] = machine.handle["has_volume"] = True
        try:
            share = await self._call(lambda: self._shares.create(machine.id))
            if await self._call(lambda: self._start(machine, request, share)):
                return True
            cause = "The container did not start with it."
        except FabricError as error:
            cause = str(error)
        self.host.reporter.notice(f"The job gets no file share for its results. {cause}")
        with contextlib.suppress(SandboxGoneError):
            await self._call(lambda: self._destroy(machine))
            async with asyncio.timeout(_START_SECONDS):
                while await self._call(lambda: self._status(machine)):  # Until its name is free again.
                    await asyncio.sleep(2)
        del self._unfinished[machine.id]["has_volume"], machine.handle["has_volume"]
        return False

    async def _start(self, machine: Machine, request: Request, share: dict[str, str] | None) -> bool:
        # Azure counts in tenths.
        gigabytes = math.ceil((self.target.memory or _DEFAULT_MEMORY) / 2**30 * 10) / 10
        container: dict[str, Any] = {
            "image": self._image,
            "command": ["sh", "-c", HOLD_LEASE, "sh", str(math.ceil(request.lease))],
            "resources": {"requests": {"cpu": self.target.cpus or 1, "memoryInGB": gigabytes}},
        }
        containers = [{"name": _CONTAINER, "properties": container}]
        properties: dict[str, Any] = {"osType": "Linux", "restartPolicy": "Never", "containers": containers}
        if share:
            properties["volumes"] = [{"name": "results", "azureFile": share}]
            container["volumeMounts"] = [{"name": "results", "mountPath": PARKING_FOLDER}]
        group = {
            "location": self.key("AZURE_REGION"),
            "tags": self.tags(request.id),
            "properties": properties,
        }
        try:
            await self.client.container_groups.begin_create_or_update(
                *self._place(machine), group, polling=False
            )
        except Exception as error:
            if "InaccessibleImage" in str(error) or "RegistryErrorResponse" in str(error):
                raise self.unknown_image(self._image, error, "Name a public image with --image.") from None
            raise
        return await self._comes_up(machine)

    async def _comes_up(self, machine: Machine) -> bool:
        deadline = time.monotonic() + _START_SECONDS
        while (status := await self._status(machine)) == "starting" and time.monotonic() < deadline:
            await asyncio.sleep(2)
        return status == "running"

    async def start_again(self, machine: Machine) -> Machine | None:
        async def start() -> None:
            if await self._status(machine) == "stopped":
                starting = await self.client.container_groups.begin_start(
                    *self._place(machine), polling_interval=2
                )
                await starting.result()
            if not await self._comes_up(machine):
                raise TransientError("Azure did not start the container that reads the job's results.")

        if not self.parking(machine):
            return None
        try:
            await self._call(start)
        except SandboxGoneError:
            return None
        return machine

    async def _status(self, machine: Machine) -> str:
        group = await self.client.container_groups.get(*self._place(machine))
        if group.provisioning_state in ("Failed", "Deleting"):
            return "stopped"
        return _STATUSES.get(group.instance_view and group.instance_view.state, "starting")

    async def _attach(self, machine: Machine) -> None:
        if await self._status(machine) == "stopped":
            raise self.gone("its lease ran out, or it was stopped")

    async def _spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        await self._attach(machine)
        shell = {"command": "/bin/sh", "terminalSize": {"rows": 24, "cols": 80}}  # It can have no arguments.
        grant = await self.client.containers.execute_command(*self._place(machine), _CONTAINER, shell)
        terminal = await WebSocketTerminal.open(grant.web_socket_uri, binary=False, first=grant.password)
        return await spawn_in_terminal(terminal, argv, self.target)

    async def _find(self, tags: dict[str, str]) -> Sequence[Listing]:
        found = []
        async for group in self.client.container_groups.list_by_resource_group(
            self.key("AZURE_RESOURCE_GROUP")
        ):
            if tags.items() <= (group.tags or {}).items() and group.provisioning_state != "Deleting":
                status = await self._status(Machine(group.name, {"id": group.name}))  # A list has no states.
                found.append(
                    self.listing(group.tags, {"id": group.name, "has_volume": bool(group.volumes)}, status)
                )
        return found

    async def _renew(self, machine: Machine, seconds: int) -> None:
        await renew_lease(lambda argv: self._spawn(machine, argv), seconds)

    async def _destroy(self, machine: Machine) -> None:
        try:
            if self.parking(machine):  # First, since only the group is listed.
                await self._call(lambda: self._shares.delete(machine.id))
        except FabricError as error:  # That must not keep the container's bill running.
            self.host.reporter.notice(f"The file share {machine.id} may be left in Azure. {error}")
        await self.client.container_groups.begin_delete(*self._place(machine), polling=False)
