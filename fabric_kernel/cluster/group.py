"""A cluster's workers on one target: how many there are to be, and how that changes."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence

from fabric_kernel.cluster.members import Members
from fabric_kernel.cluster.worker import Hub, Worker
from fabric_kernel.common.requests.cluster import WorkerSetup
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError
from fabric_kernel.sandbox.live import LiveSandbox

_STARTS_AT_ONCE = 8
"""An SSH server drops logins beyond ten at a time, and a start takes the host's memory."""
_REPLACEMENTS = 3
"""For each worker that the user asked for, so that work which kills its machine can't run up a bill."""


class Group:
    def __init__(self, hub: Hub, members: Members, target: Target) -> None:
        self.target = target
        self.workers: list[Worker] = []
        """Oldest first, with those that are still starting."""
        self.resting = 0
        """How many were lost, or stopped for being idle. Others start once there is work."""
        self._hub, self._members = hub, members
        self._wanted = self._replacements = 0
        self._threads: int | None = None
        self._turn = asyncio.Semaphore(_STARTS_AT_ONCE)

    async def resize(self, count: int, threads: int | None) -> None:
        """Returns once they have all joined. After a failure or an interrupt, those that have joined stay."""
        self._wanted, self._replacements, self.resting = count, _REPLACEMENTS * count, 0
        if threads not in (None, self._threads):
            await self.shed(self.workers, by_force=True)
            self._threads = threads
        await self.shed(self.workers[count:], by_force=True)
        try:
            if self.target.provider == "ssh" and count and not self.workers:
                await self._await_all([self._add()])  # Alone, so that a password is asked for once.
            while len(self.workers) < count:
                self._add()
            await self._await_all(self.workers.copy())
        finally:
            await asyncio.gather(*(worker.stop() for worker in self.workers if not worker.arrival.done()))

    async def shed(self, workers: Sequence[Worker], *, by_force: bool) -> int:
        """End these, once Dask has moved their results to others. Returns how many have ended.

        One whose results have nowhere to go stays, unless it is ended `by_force`.
        """
        scheduler, workers = self._hub.scheduler, list(workers)
        if not workers:
            return 0
        self._hub.session.reporter.progress("Moving results to the workers that stay")
        for worker in workers:
            worker.is_leaving = True
        try:
            await scheduler.retire(*(worker.id for worker in workers))
        finally:
            for worker in workers:
                worker.is_leaving = by_force or worker.id not in scheduler.joined
            await asyncio.gather(*(worker.stop() for worker in workers if worker.is_leaving))
        return sum(worker.is_leaving for worker in workers)

    def wake(self) -> None:
        """There is work, so start workers in place of those that are `resting`."""
        resting, self.resting = self.resting, 0
        with self._hub.session.reporter.quietly():
            for _ in range(resting):
                self._add().arrival.add_done_callback(self._tell_of_failure)

    def _tell_of_failure(self, arrival: asyncio.Future[FabricError | None]) -> None:
        if error := arrival.result():
            self._hub.session.reporter.warn(f"A new worker on {self.target.label} could not start. {error}")

    def _add(self) -> Worker:
        self.workers.append(worker := Worker(self._hub, self.target, self._turn, self._setup))
        worker.life.add_done_callback(lambda _: self._remove(worker))
        return worker

    def _remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        if worker.is_lost and self._replacements:
            self._replacements -= 1
            self.resting += 1

    async def _await_all(self, workers: list[Worker]) -> None:
        label, waiting = self.target.label, {worker.arrival for worker in workers}
        while waiting:
            waiting = (await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED))[1]
            ready = sum(worker.id in self._hub.scheduler.joined for worker in self.workers)
            self._hub.session.reporter.progress(f"{ready} of {self._wanted} workers are ready on {label}")
        if failed := [(worker, error) for worker in workers if (error := worker.arrival.result())]:
            await asyncio.gather(*(worker.stop() for worker, _ in failed))
            error = failed[0][1]
            if self.workers:
                raise type(error)(f"{error} {len(self.workers)} of {self._wanted} workers run on {label}.")
            raise error

    def _setup(self, sandbox: LiveSandbox) -> WorkerSetup:
        target, has_own_machine = self.target, sandbox.is_disposable or self.target.provider == "slurm"
        return {
            "member": self._members.describe(sandbox),
            "scheduler": self._hub.scheduler.address,
            "threads": self._threads or (math.ceil(target.cpus) if target.cpus else None),
            "memory": target.memory,
            "neighbours": 1 if has_own_machine else max(self._wanted, 1),
        }
