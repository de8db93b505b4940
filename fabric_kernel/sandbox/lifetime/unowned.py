"""The lifetime of a job's sandbox, which has no owner and no watchdog of its own: the job's record has."""

from __future__ import annotations

import contextlib

from fabric_kernel.common.requests.job import Parking
from fabric_kernel.errors import FabricError
from fabric_kernel.sandbox.lifetime import ending
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.parts import Parts
from fabric_kernel.sandbox.sandbox_runtime import SandboxRuntime

_COSTLY_SECONDS = 24 * 3600.0
COLLECTION_SECONDS = 3600.0
_RENEW_EVERY = 60.0
_WHILE_IT_LIVES = 'while kill -0 "$1" 2>/dev/null; do sleep 1; done'


class Unowned:
    def __init__(self, parts: Parts, runtime: SandboxRuntime) -> None:
        self._parts, self._runtime, self._clock = parts, runtime, parts.session.clock

    async def begin(self, job: str) -> float | None:
        """Let the sandbox outlive this process. Returns the Unix time by which the job must have ended."""
        record, provider = self._parts.record, self._parts.provider
        seconds = record.target.keep_running or (
            _COSTLY_SECONDS if provider.billed or provider.leased else None
        )
        if record.ttl_ends and not record.target.keep_running:
            seconds = None
        until = min(filter(None, (record.ttl_ends, seconds and self._clock.now() + seconds)), default=None)
        await self._parts.machine.give_to_job(job, until)
        # At its provider's limit such a machine is only paused, and the job goes on when a host comes.
        return until if provider.pauses_at_deadline else self._parts.machine.deadline

    @property
    def parking(self) -> Parking | None:
        return self._parts.provider.parking(self._parts.record.machine)

    @property
    def keeps_results(self) -> bool:
        return self._parts.provider.keeps_results(self._parts.record.machine)

    async def pause_after(self, agent_pid: int) -> None:
        """A finished job's agent leaves when no host is there."""
        argv = ["sh", "-c", _WHILE_IT_LIVES, "sh", str(agent_pid)]
        await self._parts.provider.pause_after(self._parts.record.machine, argv)

    async def serve_proxy(self) -> None:
        """For the one process that watches the job."""
        await self._parts.start_proxy()

    async def keep_leased(self) -> None:
        """Until cancelled. A machine that was paused wakes with a short lease."""
        while self._parts.provider.leased:
            await self._clock.sleep(_RENEW_EVERY)
            with contextlib.suppress(
                FabricError
            ):  # The link meets the same fault, and the next turn retries.
                await self._parts.machine.lease_until(self._parts.record.until)

    async def hold_for_collection(self) -> None:
        """The machine must not end while the results come home."""
        until = self._parts.record.until
        if until and until < self._clock.now() + COLLECTION_SECONDS:
            await self._parts.machine.lease_until(self._clock.now() + COLLECTION_SECONDS)

    async def end(self) -> None:
        """From here on it is as any other sandbox that ends, with a watchdog to finish that."""
        parts = self._parts
        note = ending.plan_ending(parts.record, Reason.STOP)
        parts.machine.take_over_ending(job="", kept=False, ending=note)
        await ending.end(parts, self._runtime, note)
