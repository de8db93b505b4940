"""Vercel Sandbox: microVMs whose time limit can grow, up to the plan's, but never shrink."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import subprocess
import time
from collections.abc import Sequence
from typing import Any

from fabric_kernel.errors import ProviderError, SandboxGoneError
from fabric_kernel.providers.contract import ID_TAG, OWNER_TAG, Listing, Machine, Process, Request
from fabric_kernel.providers.file_calls import FileCalls
from fabric_kernel.providers.sdk import Output, SdkProcess, SdkProvider

_HOBBY_LIMIT = 45 * 60
_PRO_LIMIT = 24 * 3600
_NOTICE = 15 * 60
_MIB_PER_CPU = 2048
_NEVER = 0
_STATUSES = {"running": "running", "pending": "starting"}


class VercelProvider(SdkProvider, FileCalls):
    name = "vercel"
    title = "Vercel"
    summary = "Vercel's cloud sandboxes"
    sdk_module = "vercel.sandbox"
    keys = ("VERCEL_TOKEN", "VERCEL_TEAM_ID", "VERCEL_PROJECT_ID")
    options = frozenset({"image", "cpus", "memory", "network"})
    leased = text_only = True
    recycle_after = 16 << 20  # A stream that reconnects replays the process's whole log.

    _last_session: tuple[str, Any] = ("", None)
    """The sandbox that was last looked up and its session, which spares each file call a look-up."""

    @functools.cached_property
    def _client(self) -> Any:
        async def credentials() -> Any:
            return self.sdk.SandboxCredentials(*map(self.key, self.keys))

        # Never from `.env`: a sandbox may have written that, and the token goes to this address.
        url = os.environ.get("FABRIC_VERCEL_API_URL")
        options = self.sdk.SandboxServiceOptions(base_url=url, credentials_factory=credentials)
        return self.sdk.SandboxClient.create(options=options)

    async def _create(self, request: Request) -> Machine:
        lease, started = math.ceil(request.lease), time.time()
        try:
            await self._client.get_or_create_sandbox(
                name=request.id,
                resume=False,
                image=self.target.image,
                execution_time_limit=min(lease, _HOBBY_LIMIT),
                resources=self._resources(),
                persistent=request.is_job,
                snapshot_expiration=_NEVER if request.is_job else None,
                network_policy=self._network(),
                tags=self.tags(request.id),
            )
        except self.sdk.SandboxTerminalStateError as error:
            self.made(request, request.id)
            raise ProviderError(f"Vercel could not start the sandbox: {self.detail(error)}.") from None
        except self.sdk.SandboxApiError as error:
            if error.status_code in (400, 404) and "image" in str(error).lower():
                fix = "--image takes an image in your project's Vercel Container Registry."
                raise self.unknown_image(self.target.image, error, fix) from None
            if error.status_code == 404:
                fix = "Check VERCEL_TEAM_ID and VERCEL_PROJECT_ID."
                raise ProviderError(f"Vercel refused: {self.detail(error)}. {fix}") from None
            raise
        machine = self.made(request, request.id)
        machine.handle["started"], machine.deadline = started, started + _PRO_LIMIT
        machine.handle["keeps_disk"] = request.is_job
        if lease > _HOBBY_LIMIT:
            await self._renew(machine, lease)
        return machine

    def keeps_results(self, machine: Machine) -> bool:
        return bool(machine.handle.get("keeps_disk"))

    async def start_again(self, machine: Machine) -> Machine | None:
        async def resume() -> None:
            await (await self._client.get_sandbox(name=machine.handle["id"])).session()

        if not self.keeps_results(machine):
            return None
        started = time.time()
        try:
            await self._call(resume)
        except SandboxGoneError:
            return None
        return dataclasses.replace(machine, handle=machine.handle | {"started": started})

    def _resources(self) -> Any:
        """Each CPU brings 2 GiB of memory, and Vercel gives one CPU or an even number."""
        cpus = max(self.whole_cpus or 0, math.ceil((self.memory_mib or 0) / _MIB_PER_CPU))
        return self.sdk.SandboxResources(vcpus=cpus + cpus % 2 if cpus > 1 else 1) if cpus else None

    def _network(self) -> Any:
        if self.network_is_open:
            return None
        domains, cidrs = self.allow_list
        if not (domains or cidrs):
            return self.sdk.NetworkPolicy.deny_all()
        subnets = self.sdk.NetworkPolicySubnets(allow=cidrs) if cidrs else None
        return self.sdk.NetworkPolicy.custom(dict.fromkeys(domains, ()), subnets)

    async def _session(self, machine: Machine) -> Any:
        """Calls on the sandbox itself would silently boot a stopped one again, without its kernel."""
        session = (await self._client.get_sandbox(name=machine.handle["id"])).current_session
        if session is None or session.status not in _STATUSES:
            raise self.gone("it reached its time limit, or was stopped")
        self._last_session = (machine.id, session)
        return session

    async def _files(self, machine: Machine) -> Any:
        sandbox_id, session = self._last_session
        return (session if sandbox_id == machine.id else await self._session(machine)).fs

    async def write_file(self, machine: Machine, path: str, data: bytes) -> None:
        async def write(found: Machine) -> None:
            await (await self._files(found)).write_bytes(path, data)

        await self._call_on(machine, write, delays=())

    async def read_file(self, machine: Machine, path: str, limit: int) -> bytes:
        async def read(found: Machine) -> bytes:
            data = bytearray()
            async with (await self._files(found)).open(path, "rb") as file:
                while len(data) <= limit and (piece := await file.read(limit + 1)):
                    data += piece
            return bytes(data)

        return await self._call_on(machine, read, delays=())

    async def _attach(self, machine: Machine) -> None:
        await self._session(machine)

    async def _spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        session = await self._session(machine)
        process = await session.create_process(argv[0], argv[1:], stdin=subprocess.PIPE)

        async def receive(output: Output) -> int:
            async with process.stdout, process.stderr:
                await output.copy(process.stdout, process.stderr)
            return await process.wait()

        return SdkProcess(receive=receive, send=process.stdin.send, hang_up=process.stdin.aclose)

    async def _find(self, tags: dict[str, str]) -> Sequence[Listing]:
        key = ID_TAG if ID_TAG in tags else OWNER_TAG  # A query takes one tag.
        query = self.sdk.SandboxQueryByCreatedAt(tag=self.sdk.TagFilter(key=key, value=tags[key]))
        return [
            self.listing(sandbox.tags, {"id": sandbox.name}, _STATUSES.get(sandbox.status, "stopped"))
            async for sandbox in self._client.query_sandboxes(query=query)
            if tags.items() <= (sandbox.tags or {}).items()
        ]

    async def _renew(self, machine: Machine, seconds: int) -> None:
        session, handle = await self._session(machine), machine.handle
        # By this computer's clock where possible, which may differ from Vercel's.
        started = handle.get("started") or (session.started_at or session.requested_at) / 1000
        age, granted = time.time() - started, session.execution_time_limit.total_seconds()
        wanted = age + seconds
        if age > _HOBBY_LIMIT - _NOTICE:
            # Only a refusal tells the plan, so ask for more than Hobby allows while there is time to warn.
            wanted = max(wanted, _HOBBY_LIMIT + 60)
        while (more := math.floor(min(wanted, handle.get("limit", _PRO_LIMIT)) - granted)) > 0:
            try:
                await session.extend_execution_time_limit(more)
                break
            except self.sdk.SandboxApiError as error:
                if error.code != "sandbox_timeout_invalid":
                    raise
                handle["limit"] = _HOBBY_LIMIT if granted < _HOBBY_LIMIT < granted + more else granted
        machine.deadline = started + handle.get("limit", _PRO_LIMIT)

    async def _destroy(self, machine: Machine) -> None:
        await (await self._client.get_sandbox(name=machine.handle["id"])).destroy(
            delete_orphan_snapshots=True
        )

    async def close(self) -> None:
        self._last_session = ("", None)
        if client := vars(self).pop("_client", None):
            await client.aclose()

    def _retry_after(self, error: Exception) -> float | None:
        seconds = error.response.headers.get("Retry-After", "")  # type: ignore[attr-defined]
        return int(seconds) if seconds.isdecimal() else None

    def _status_of(self, error: Exception) -> int | None:
        status = getattr(error, "status_code", None)
        if status == 429:
            return self.rate_limit_or_quota(error)
        # A conflict is a create that is still under way.
        return 503 if status == 409 else status
