"""The lifetime of a job's sandbox, which has no owner and no watchdog of its own: the job's record has."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from fabric_kernel.common.requests.job import Parking
from fabric_kernel.errors import FabricError
from fabric_kernel.providers.contract import JOB_SECONDS
from fabric_kernel.sandbox.lifetime import ending
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.parts import SYNC_ERRORS, Parts
from fabric_kernel.sandbox.sandbox_runtime import SandboxRuntime
from fabric_kernel.sandbox.tasks import cancel

COLLECTION_SECONDS = 3600.0
_RENEW_EVERY = 60.0
_WHILE_IT_LIVES = 'while kill -0 "$1" 2>/dev/null; do sleep 1; done'


class Unowned:
    def __init__(self, parts: Parts, runtime: SandboxRuntime) -> None:
        self._parts, self._runtime, self._clock = parts, runtime, parts.session.clock

    async def begin(self, job: str) -> float | None:
        """Let the sandbox outlive this process. Returns the Unix time by which the job must have ended."""
        record, provider = self._parts.record, self._parts.provider
        seconds = record.target.keep_running or (JOB_SECONDS if provider.billed or provider.leased else None)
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
        await self._lease_again_and_again(lambda: self._parts.record.until)

    async def _lease_again_and_again(self, until: Callable[[], float | None]) -> None:
        while self._parts.provider.leased:
            await self._clock.sleep(_RENEW_EVERY)
            # The link meets the same fault, and the next turn retries.
            with contextlib.suppress(FabricError):
                await self._parts.machine.lease_until(until())

    @contextlib.asynccontextmanager
    async def held_for_collection(self) -> AsyncIterator[None]:
        """The machine must not end while the results come home."""

        def end_of_lease() -> float:
            return max(self._parts.record.until or 0, self._clock.now() + COLLECTION_SECONDS)

        if end_of_lease() != self._parts.record.until:
            await self._parts.machine.lease_until(end_of_lease())
        leasing = asyncio.create_task(self._lease_again_and_again(end_of_lease))
        try:
            yield
        finally:
            await cancel(leasing)

    async def bring_files_home(self) -> None:
        """Ahead of the ending, which can't start a machine again. That names the files which don't come."""
        parts = self._parts
        if parts.provider.leased and parts.record.synced and parts.workspace.root.is_dir():
            try:
                await parts.while_reachable(parts.files.sync(leaving=True))
            except SYNC_ERRORS:
                if not parts.is_connected:
                    raise

    async def end(self) -> None:
        """From here on it is as any other sandbox that ends, with a watchdog to finish that."""
        parts = self._parts
        note = ending.plan_ending(parts.record, Reason.JOB_ENDED)
        parts.machine.take_over_ending(job="", kept=False, ending=note)
        await ending.end(parts, self._runtime, note)
