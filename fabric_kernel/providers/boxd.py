"""boxd: VMs that hibernate, with their memory, when nothing has reached them for a lease."""

from __future__ import annotations

import asyncio
import functools
import math
import shlex
from collections.abc import Sequence
from typing import Any

from fabric_kernel.errors import ProviderError, UsageError
from fabric_kernel.providers.contract import Listing, Machine, Process, Request
from fabric_kernel.providers.sdk import Output, SdkProcess, SdkProvider

_SIZES = (1, 2, 4, 8)
_MIB_PER_CPU = 4096
_UNUSED_PORT = 9
_EGRESS_DELAY = 1.0
# Shorter than elsewhere: visitors to its address can keep a VM awake, and only this timer is certain.
# A job's VM has none, since it holds the only copy of its results.
_RETENTION = 24 * 3600
_NEVER = 0
_STATUSES = {
    "running": "running",
    "suspended": "paused",
    "hibernated": "paused",
    "pending": "starting",
    "starting": "starting",
}
_HTTP_STATUSES = {
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "invalid_argument": 400,
    "failed_precondition": 400,
    "aborted": 503,
    "internal": 500,
}


class BoxdProvider(SdkProvider):
    name = title = sdk_module = "boxd"
    summary = "boxd's cloud VMs"
    keys = ("BOXD_API_KEY",)
    options = frozenset({"image", "cpus", "memory", "network"})
    leased = pausable = True

    @functools.cached_property
    def _client(self) -> Any:
        return self.sdk.AsyncBoxd(api_key=self.key("BOXD_API_KEY"), max_retries=0)

    @property
    def _cpus_needed(self) -> int:
        return max(self.whole_cpus or 0, math.ceil((self.memory_mib or 0) / _MIB_PER_CPU))

    def check_options(self) -> None:
        super().check_options()
        if self._cpus_needed > _SIZES[-1]:
            raise UsageError("boxd's largest machine has 8 CPUs and 32G. Ask for less.")
        if any(":" in cidr for cidr in self.allow_list[1]):
            raise UsageError("boxd's --network list takes no IPv6. Use domains or IPv4 addresses.")

    async def _create(self, request: Request) -> Machine:
        machines, lease = self._client.machines, math.ceil(request.lease)
        machine = self.made(request, await self._boot(request.id, lease))
        vm, machine.handle["is_job"] = machine.handle["id"], request.is_job
        # Every VM has a public address that follows whatever starts to listen, and it can't be removed.
        await machines.proxies.set_port(vm, _UNUSED_PORT)
        await machines.set_bot_protection(vm, mode="on")
        if not self.network_is_open:
            domains, cidrs = self.allow_list
            await machines.set_egress_allow(vm, [*domains, *cidrs] or ["none"])
            await asyncio.sleep(_EGRESS_DELAY)
        try:
            await machines.wait_until_ready(vm)
        except (self.sdk.BoxdError, TimeoutError) as error:
            if type(error) not in (self.sdk.BoxdError, TimeoutError):
                raise
            fix = "Check --image, or try again."
            raise ProviderError(f"boxd could not start the VM: {self.detail(error)}. {fix}") from None
        await self._renew(machine, lease)
        return machine

    async def _boot(self, name: str, lease: int) -> str:
        needed = self._cpus_needed
        try:
            vm = await self._client.machines.create(
                name,
                image=self.target.image,
                labels=self.tags(name),
                vcpu=min(size for size in _SIZES if size >= needed) if needed else None,
                isolated=True,  # Otherwise the VM holds a credential for the rest of the account.
                ssh=False,
                auto_suspend_timeout=0,
                idle_ignore_outbound=True,
                delete_after=lease,
            )
        except self.sdk.BoxdError as error:
            if error.code == "already_exists":  # An earlier try made it.
                return (await self._look_up(name))["id"]
            if error.code in ("not_found", "invalid_argument") and "image" in str(error).lower():
                raise self.unknown_image(self.target.image, error, "Check its name.") from None
            raise
        return vm.id

    async def _state(self, machine: Machine) -> str:
        state = (await self._client.machines.get(machine.handle["id"])).status
        if state in ("stopped", "failed", "destroyed"):
            raise self.gone(f"its state is '{state}'")
        return state

    async def _attach(self, machine: Machine) -> None:
        machines, vm = self._client.machines, machine.handle["id"]
        state = await self._state(machine)
        if wake := {"suspended": machines.resume, "hibernated": machines.wake}.get(state):
            await wake(vm)
        if state != "running":
            await machines.wait_until_ready(vm)

    async def _spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        await self._attach(machine)  # The stream itself fails only once it is read.
        stream = self._client.machines.stream_exec(machine.handle["id"], command="exec " + shlex.join(argv))

        async def receive(output: Output) -> int:
            async with stream:
                async for chunk in stream.iter_chunks():
                    await output.put(chunk.data, stderr=chunk.is_stderr)
            return -1 if stream.exit_code is None else stream.exit_code

        return SdkProcess(receive=receive, send=stream.write, hang_up=stream.write_eof)

    async def _find(self, tags: dict[str, str]) -> Sequence[Listing]:
        return [
            self.listing(vm.labels, {"id": vm.id}, _STATUSES.get(vm.status, "stopped"))
            for vm in await self._client.machines.list(labels=tags)
            if vm.status != "destroyed"
        ]

    async def _renew(self, machine: Machine, seconds: int) -> None:
        machines, vm = self._client.machines, machine.handle["id"]
        if await self._state(machine) == "running":
            await machines.exec(vm, "true")  # Only a new connection restarts the idle clock.
        await machines.set_auto_hibernate_timeout(vm, seconds)
        await machines.set_delete_after(vm, _NEVER if machine.handle.get("is_job") else seconds + _RETENTION)

    async def _pause(self, machine: Machine) -> None:
        if await self._state(machine) != "hibernated":
            await self._client.machines.hibernate(machine.handle["id"])

    async def _destroy(self, machine: Machine) -> None:
        await self._client.machines.delete(machine.handle["id"])

    async def close(self) -> None:
        if client := vars(self).pop("_client", None):
            await client.close()

    def _status_of(self, error: Exception) -> int | None:
        if isinstance(error, self.sdk.RateLimitError):
            return self.rate_limit_or_quota(error)
        return _HTTP_STATUSES.get(getattr(error, "code", ""), getattr(error, "http_status", None))
