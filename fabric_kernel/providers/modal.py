"""Modal: containers with GPUs. Their timeout can't be moved, so the main process holds the lease."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Sequence
from typing import Any

from fabric_kernel.config.images import default_image, resolve_image
from fabric_kernel.errors import UsageError
from fabric_kernel.providers.contract import LEASE_SECONDS, PARKING_FOLDER, Listing, Machine, Process, Request
from fabric_kernel.providers.lease_file import HOLD_LEASE, LEASE_COMMAND, renew_lease
from fabric_kernel.providers.sdk import Output, SdkProcess, SdkProvider

_APP = "fabric-kernel"
_LONGEST_LIFE = 24 * 3600
_CONNECT_SECONDS = 10
_VCPUS_PER_CORE = 2
_FEWEST_CORES = 0.125
_ENDINGS = {0: "its lease ran out", 124: "it reached its time limit", 137: "it was terminated"}


class ModalProvider(SdkProvider):
    name = "modal"
    title = "Modal"
    summary = "Modal's cloud sandboxes, with GPUs"
    sdk_module = "modal"
    keys = ("MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET")
    options = frozenset({"image", "cpus", "memory", "gpu", "network"})
    lease_command = LEASE_COMMAND
    leased = True

    _client: Any = None
    _app: Any = None
    _sandbox: Any = None

    @property
    def _uses_login(self) -> bool:
        """Whether the credentials are those that `modal setup` stored."""
        path = os.environ.get("MODAL_CONFIG_PATH") or os.path.expanduser("~/.modal.toml")
        return not any(map(self.key, self.keys)) and os.path.isfile(path)

    def _why_no_credentials(self) -> str | None:
        reason = None if self._uses_login else super()._why_no_credentials()
        return reason and f"{reason} Or run `modal setup`."

    def check_options(self) -> None:
        super().check_options()
        if (gpu := self.target.gpu) and (gpu.isdigit() or gpu == "all"):
            raise UsageError(f"modal needs a GPU's type, not '{gpu}'. Use --gpu T4, or H100:2 for two.")

    async def _connect(self) -> Any:
        if self._app is None:
            # Without a network, the SDK would go on trying for a minute.
            async with asyncio.timeout(_CONNECT_SECONDS):
                if self._client is None and not self._uses_login:
                    self._client = await self.sdk.Client.from_credentials.aio(*map(self.key, self.keys))
                self._app = await self.sdk.App.lookup.aio(_APP, create_if_missing=True, client=self._client)
        return self._app

    async def _create(self, request: Request) -> Machine:
        return await self._start(request, self.target.gpu, self.target.ttl)

    async def start_again(self, machine: Machine) -> Machine | None:
        if not self.parking(machine):
            return None
        return await self._call(lambda: self._start(Request(machine.id, is_job=True), gpu=None, ttl=None))

    def _volume_name(self, sandbox_id: str) -> str:
        """Volumes have no tags, so the name holds them."""
        return f"fabric-{self.host.owner}-{sandbox_id}"

    async def _start(self, request: Request, gpu: str | None, ttl: float | None) -> Machine:
        image, app = resolve_image(self.target.image or default_image()), await self._connect()
        volumes = {}
        if request.is_job:
            name = self._volume_name(request.id)
            volumes[PARKING_FOLDER] = self.sdk.Volume.from_name(
                name, create_if_missing=True, client=self._client
            )
        # The layers above end a sandbox at its --ttl, and need a moment to bring its files home.
        life = math.ceil(min(_LONGEST_LIFE, (ttl or math.inf) + LEASE_SECONDS))
        deadline = time.time() + life
        try:
            sandbox = await self.sdk.Sandbox.create.aio(
                *("sh", "-c", HOLD_LEASE, "sh", str(math.ceil(request.lease))),
                app=app,
                client=self._client,
                name=request.id,
                tags=self.tags(request.id),
                image=self.sdk.Image.from_registry(image).entrypoint([]),
                timeout=life,
                gpu=gpu,
                volumes=volumes,
                cpu=self.target.cpus and max(_FEWEST_CORES, self.target.cpus / _VCPUS_PER_CORE),
                memory=self.memory_mib,
                **self._network(),
            )
        except self.sdk.exception.AlreadyExistsError:
            # An earlier try made it, and the reply was lost.
            handle = await self._look_up(request.id) | {"has_volume": request.is_job}
            return Machine(request.id, handle, deadline=deadline)
        except self.sdk.exception.ImageBuildError as error:
            raise self.unknown_image(image, error, "Check its name, and that it is public.") from None
        machine = self.made(request, sandbox.object_id)
        machine.deadline, machine.handle["has_volume"] = deadline, request.is_job
        await self._keep(sandbox)
        return machine

    def _network(self) -> dict[str, Any]:
        if self.network_is_open:
            return {}
        domains, cidrs = self.allow_list
        if not (domains or cidrs):
            return {"block_network": True}
        route = self.sdk.OutboundRoute
        allowed = [route.tls(domains=domains)] if domains else []
        allowed += [route.ip(cidrs=cidrs)] if cidrs else []
        return {"outbound_policy": self.sdk.OutboundPolicy(routes=[*allowed, route.any().block()])}

    async def _keep(self, sandbox: Any) -> None:
        previous, self._sandbox = self._sandbox, sandbox
        if previous is not None:
            await previous.detach.aio()

    async def _get(self, machine: Machine) -> Any:
        await self._connect()
        if self._sandbox is None or self._sandbox.object_id != machine.handle["id"]:
            await self._keep(self.sdk.Sandbox.from_id(machine.handle["id"], client=self._client))
        return self._sandbox

    async def _attach(self, machine: Machine) -> None:
        if (code := await (await self._get(machine)).poll.aio()) is not None:
            raise self.gone(_ENDINGS.get(code, f"its main process ended with code {code}"))

    async def _spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        await self._attach(machine)
        process = await self._sandbox.exec.aio(*argv, text=False)

        async def receive(output: Output) -> int:
            await output.copy(process.stdout, process.stderr)
            return await process.wait.aio()

        async def send(data: bytes) -> None:
            process.stdin.write(data)
            await process.stdin.drain.aio()

        async def hang_up() -> None:
            process.stdin.write_eof()
            await process.stdin.drain.aio()

        return SdkProcess(receive=receive, send=send, hang_up=hang_up)

    async def _find(self, tags: dict[str, str]) -> Sequence[Listing]:
        app = await self._connect()
        found = []
        async for sandbox in self.sdk.Sandbox.list.aio(app_id=app.app_id, tags=tags, client=self._client):
            with contextlib.suppress(self.sdk.exception.NotFoundError):
                found.append(self.listing(await sandbox.get_tags.aio(), {"id": sandbox.object_id}, "running"))
        return found

    async def list(self) -> Sequence[Listing] | None:
        running = {each.machine.id: each for each in await super().list() or ()}
        prefix = self._volume_name("")
        for volume in await self._call(lambda: self.sdk.Volume.objects.list.aio(client=self._client)):
            if (volume.name or "").startswith(prefix):
                alone = Listing(Machine(volume.name.removeprefix(prefix)), "stopped")
                if handle := running.setdefault(alone.machine.id, alone).machine.handle:
                    handle["has_volume"] = True
        return [*running.values()]

    async def destroy(self, machine: Machine) -> None:
        may_have_volume = machine.handle.get("has_volume", not machine.handle)
        await super().destroy(machine)
        if may_have_volume and self._app:
            # One that was started to read the volume may not be on record yet.
            for found in await self._call(lambda: self._find(self.tags(machine.id))):
                await super().destroy(found.machine)
            delete, name = self.sdk.Volume.objects.delete.aio, self._volume_name(machine.id)
            await self._call(lambda: delete(name, allow_missing=True, client=self._client))

    async def _renew(self, machine: Machine, seconds: int) -> None:
        await renew_lease(lambda argv: self._spawn(machine, argv), seconds)

    async def _destroy(self, machine: Machine) -> None:
        await (await self._get(machine)).terminate.aio()

    async def close(self) -> None:
        await self._keep(None)
        client, self._client, self._app = self._client, None, None
        if client is not None:
            await client.close.aio()

    def _status_of(self, error: Exception) -> int | None:
        errors = self.sdk.exception
        if isinstance(error, errors.ResourceExhaustedError):
            return self.rate_limit_or_quota(error)
        statuses = {
            errors.AuthError: 401,
            errors.PermissionDeniedError: 403,
            errors.NotFoundError: 404,
            errors.InvalidError: 400,
            errors.VersionError: 400,
            errors.InternalError: 500,
            errors.ServiceError: 503,
        }
        return next((status for kind, status in statuses.items() if isinstance(error, kind)), None)
