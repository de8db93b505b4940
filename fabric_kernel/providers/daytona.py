"""Daytona: sandboxes from any registry's image, which pause when the lease runs out."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import functools
import hashlib
import math
import re
from collections.abc import Sequence
from typing import Any

from fabric_kernel.config.images import default_image, resolve_image
from fabric_kernel.errors import ProviderError, TransientError
from fabric_kernel.providers.contract import Listing, Machine, Process, Request
from fabric_kernel.providers.file_calls import FileCalls
from fabric_kernel.providers.sdk import PAUSED_RETENTION, Output, SdkProcess, SdkProvider

_START_SECONDS = 180
_IDLE_SECONDS = 300
_VCPUS_PER_CORE = 2
_STATUSES = {"started": "running", "pausing": "paused", "paused": "paused"}
_STARTING = ("queued", "creating", "starting")
_DELETED = ("destroying", "destroyed")


def _registered_name(image: str) -> str:
    readable = re.sub(r"[^a-z0-9]+", "-", image.lower())[-40:].strip("-")
    return f"fabric-{readable}-{hashlib.sha256(image.encode()).hexdigest()[:8]}"


class DaytonaProvider(SdkProvider, FileCalls):
    name = "daytona"
    title = "Daytona"
    summary = "Daytona's cloud sandboxes"
    sdk_module = "daytona.v2.daytona"  # The package itself loads this, the slow part, on first use.
    keys = ("DAYTONA_API_KEY",)
    options = frozenset({"image", "cpus", "memory", "network"})
    leased = pausable = True
    recycle_after = 64 << 20

    _sandbox: Any = None

    @functools.cached_property
    def _client(self) -> Any:
        from daytona import AsyncDaytona, DaytonaConfig

        return AsyncDaytona(DaytonaConfig(api_key=self.key("DAYTONA_API_KEY"))).v2

    async def _load_sdk(self) -> None:
        await super()._load_sdk()
        if "_client" not in vars(self):
            # Making the client loads the certificate store many times over, which takes half a second.
            await asyncio.to_thread(lambda: self._client)

    async def _create(self, request: Request) -> Machine:
        from daytona.v2 import SandboxTerminalStateError

        try:
            sandbox = await self._order(request)
            machine = self.made(request, sandbox.id)
            if sandbox.state != "started":
                await sandbox.wait(timeout=_START_SECONDS)
        except SandboxTerminalStateError as error:
            self.made(request, error.sandbox_id)
            raise ProviderError(f"Daytona could not start the sandbox: {self.detail(error)}.") from None
        self._sandbox = sandbox
        machine.memory_limit = sandbox.memory_max_mib and sandbox.memory_max_mib << 20
        return machine

    async def _order(self, request: Request) -> Any:
        """Ask for the sandbox, without waiting for it to start."""
        from daytona.v2 import Resources

        cores = self.target.cpus and self.target.cpus / _VCPUS_PER_CORE
        return await self._client.create(
            await self._register(resolve_image(self.target.image or default_image())),
            labels=self.tags(request.id),
            resources=Resources(cpu=cores, memory_mib=self.memory_mib),
            persistent=True,
            lifecycle_policy={
                "timeout_seconds": math.ceil(request.lease),
                "on_timeout": "pause",
                "idle_expiry_seconds": PAUSED_RETENTION,
                "on_idle_timeout": "delete",
            },
            idempotency_key=request.id,
            wait_seconds=0,
            **self._network(),
        )

    async def _register(self, image: str) -> str:
        """Import the image unless an earlier sandbox did, and return its name at Daytona."""
        from daytona.v2 import ImageBuildFailedError, ImageNameTakenError, NotFoundError

        images, name = self._client.images, _registered_name(image)
        try:
            status = (await images.get(name)).status
        except NotFoundError:
            status = None
        if status == "ready":
            return name
        self.host.reporter.progress(f"Importing {image} into Daytona, once")
        try:
            if status is None:
                with contextlib.suppress(ImageNameTakenError):  # Another kernel was first.
                    await images.pull(image, name=name, wait=False)
            imported = await images.get(name, wait="ready", timeout=3600)
            if imported.status != "ready":
                # A failed import would keep the name, and so fail every later try.
                await images.delete(imported.id)
                raise ImageBuildFailedError(imported.error or "the import failed")
        except ImageBuildFailedError as error:
            fix = "Check its name, and that Daytona has credentials for its registry."
            raise self.unknown_image(image, error, fix) from None
        return name

    def _network(self) -> dict[str, Any]:
        if self.network_is_open:
            return {}
        domains, cidrs = self.allow_list
        policy: dict[str, Any] = {"block_all": True, "allow_cidrs": cidrs}
        if domains:
            policy["allow_domains"] = domains
        return {"network_policy": policy}

    async def _get(self, machine: Machine) -> Any:
        if self._sandbox is None or self._sandbox.id != machine.handle["id"]:
            self._sandbox = await self._client.get(machine.handle["id"])
        return self._sandbox

    async def _attach(self, machine: Machine) -> None:
        self._sandbox = None
        sandbox = await self._get(machine)
        if sandbox.state in (*_DELETED, "error"):
            raise self.gone(sandbox.error) if sandbox.error else self.gone()
        if sandbox.state in ("pausing", "stopping"):
            await sandbox.wait(until=["paused", "stopped"], timeout=_START_SECONDS)
        if sandbox.state == "paused":
            await sandbox.resume(timeout=_START_SECONDS)
        elif sandbox.state == "stopped":
            await sandbox.start(timeout=_START_SECONDS)
        elif sandbox.state != "started":
            await sandbox.wait(timeout=_START_SECONDS)

    async def _spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        from daytona.v2 import SandboxNotRunningError

        try:
            process = await (await self._get(machine)).process.start(argv=argv, stdin="open")
        except SandboxNotRunningError:
            await self._attach(machine)
            process = await self._sandbox.process.start(argv=argv, stdin="open")

        async def receive(output: Output) -> int:
            result = None
            async with contextlib.aclosing(process.stream_logs(encoding="base64")) as events:
                async for event in events:
                    if event.type == "log":
                        await output.put(
                            base64.b64decode(event.frame.data), stderr=event.frame.channel == "stderr"
                        )
                    elif event.type == "warning":
                        raise TransientError("Daytona dropped output that had not been read.")
                    elif event.type == "state":
                        result = event.result
            code = (result or await process.wait()).exit_code
            return -1 if code is None else code

        return SdkProcess(receive=receive, send=process.write_stdin, hang_up=process.close_stdin)

    async def write_file(self, machine: Machine, path: str, data: bytes) -> None:
        async def write(found: Machine) -> None:
            await (await self._get(found)).fs.write_bytes(path, data)

        await self._call_on(machine, write, delays=())

    async def read_file(self, machine: Machine, path: str, limit: int) -> bytes:
        async def read(found: Machine) -> bytes:
            return await (await self._get(found)).fs.read_bytes(path, max_response_bytes=limit)

        return await self._call_on(machine, read, delays=())

    async def _find(self, tags: dict[str, str]) -> Sequence[Listing]:
        from daytona.v2 import NotFoundError

        found = []
        async for hit in self._client.search_iter(labels=tags):
            with contextlib.suppress(NotFoundError):
                state = (await self._client.get(hit.id)).state  # The search lags by seconds.
                if state not in _DELETED:
                    status = _STATUSES.get(state, "starting" if state in _STARTING else "stopped")
                    found.append(self.listing(hit.labels, {"id": hit.id}, status))
        return found

    async def _renew(self, machine: Machine, seconds: int) -> None:
        from daytona.v2 import ConflictError

        try:
            await (await self._get(machine)).update_lifecycle_policy(timeout_seconds=seconds)
        except ConflictError:
            if (await self._client.get(machine.handle["id"])).state in _DELETED:
                raise self.gone() from None
            raise TransientError("Daytona is busy with the sandbox. Try again in a moment.") from None

    async def pause_after(self, machine: Machine, argv: Sequence[str]) -> None:
        async def arrange(found: Machine) -> None:
            sandbox = await self._get(found)
            await sandbox.process.start(argv=argv)  # Daytona counts a running process as activity.
            # In place of the deletion of a paused sandbox, so results last until they are collected.
            await sandbox.update_lifecycle_policy(idle_expiry_seconds=_IDLE_SECONDS, on_idle_timeout="pause")

        await self._call_on(machine, arrange)

    async def _pause(self, machine: Machine) -> None:
        sandbox = await self._client.get(machine.handle["id"])
        if sandbox.state == "started":
            await sandbox.pause(timeout=_START_SECONDS)

    async def _destroy(self, machine: Machine) -> None:
        sandbox = await self._client.get(machine.handle["id"])
        if sandbox.state not in _DELETED:
            await sandbox.delete()

    async def close(self) -> None:
        self._sandbox = None
        if client := vars(self).pop("_client", None):
            await client.close()

    def _retry_after(self, error: Exception) -> float | None:
        milliseconds = getattr(error, "retry_after_ms", None)
        return milliseconds / 1000 if milliseconds else getattr(error, "retry_after_seconds", None)

    def _status_of(self, error: Exception) -> int | None:
        code = getattr(error, "code", None)
        if code in ("LIMIT_EXCEEDED", "PROJECT_BUDGET_EXCEEDED"):
            return 402
        if code in ("SANDBOX_TRANSITION_IN_PROGRESS", "SANDBOX_NOT_RUNNING"):
            return 503
        return getattr(error, "status_code", None)
