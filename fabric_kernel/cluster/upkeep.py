"""Watches the clock for a cluster's workers: their time limits, their links and their bills."""

from __future__ import annotations

from collections.abc import Callable, Collection

from fabric_kernel.cluster.group import Group
from fabric_kernel.cluster.worker import Hub
from fabric_kernel.reporter import format_duration, some_of
from fabric_kernel.sandbox.live import LiveSandbox

_TICK = 1.0
_RETIRE_AHEAD = 60.0
_UNREACHABLE_SECONDS = 20.0


class Upkeep:
    def __init__(
        self,
        hub: Hub,
        groups: Collection[Group],
        idle_limit: Callable[[LiveSandbox], float | None],
        notebook: LiveSandbox,
    ) -> None:
        """`groups` is a live view."""
        self._hub, self._groups, self._idle_limit, self._notebook = hub, groups, idle_limit, notebook
        self._clock, self._reporter = hub.session.clock, hub.session.reporter
        self._last_reached: dict[str, float] = {}
        self._last_used = self._clock.now()
        self._has_shrunk = False

    def note_use(self) -> None:
        self._last_used, self._has_shrunk = self._clock.now(), False

    async def run(self) -> str:
        """Returns once the cluster should end, with the reason."""
        while True:
            await self._clock.sleep(_TICK)
            scheduler = self._hub.scheduler
            is_starting = any(not each.arrival.done() for group in self._groups for each in group.workers)
            if is_starting or (scheduler.is_busy and scheduler.joined):
                self.note_use()
            for group in list(self._groups):
                if scheduler.is_busy:
                    group.wake()
                await self._mind_the_deadlines(group)
            self._mind_the_links()
            idle = self._clock.now() - self._last_used
            if any(idle > (self._idle_limit(each) or idle) for each in (self._notebook, *self._sandboxes())):
                if not scheduler.holds_results:
                    return f"it had no task for {format_duration(idle)}"
                await self._shrink(idle)

    def _sandboxes(self) -> list[LiveSandbox]:
        return [worker.sandbox for group in self._groups for worker in group.workers if worker.sandbox]

    async def _mind_the_deadlines(self, group: Group) -> None:
        due = [
            worker
            for worker in group.workers
            if (sandbox := worker.sandbox)
            and (deadline := sandbox.deadline)
            and deadline - self._clock.now() < min(_RETIRE_AHEAD, (deadline - sandbox.created) / 4)
        ]
        if due:
            await group.shed(due, by_force=True)
            self._reporter.warn(
                f"{some_of([worker.id for worker in due])} on {group.target.label} left the cluster, ahead "
                f"of the time limit. `%fabric cluster {group.target.label} --workers N` starts others."
            )

    def _mind_the_links(self) -> None:
        """Others take over from a worker that is out of reach. If all are, it is this computer that is."""
        now, scheduler = self._clock.now(), self._hub.scheduler
        joined = [sandbox for sandbox in self._sandboxes() if sandbox.id in scheduler.joined]
        is_online = any(sandbox.is_connected for sandbox in joined)
        self._last_reached = {
            each.id: self._last_reached.get(each.id, now) if is_online and not each.is_connected else now
            for each in joined
        }
        for sandbox_id, reached in self._last_reached.items():
            if now - reached > _UNREACHABLE_SECONDS and scheduler.is_busy:
                scheduler.order("drop", sandbox_id)
                self._hub.relay.hang_up(sandbox_id)
                self._reporter.warn(f"Worker {sandbox_id} can't be reached, so the others do its work.")

    async def _shrink(self, idle: float) -> None:
        """Stop the billed workers, except those that Dask needs to hold the results."""
        if self._has_shrunk:
            return
        self._has_shrunk = True
        billed = [
            (group, worker)
            for group in self._groups
            for worker in group.workers
            if worker.sandbox and self._idle_limit(worker.sandbox)
        ]
        used = self._last_used
        for group, worker in reversed(billed):
            if self._last_used != used:
                return
            group.resting += await group.shed([worker], by_force=False)
        self._reporter.warn(
            f"The cluster has had no task for {format_duration(idle)}, but holds results, so "
            f"{len(self._sandboxes())} of its workers keep running. The next task brings the others back. "
            "`%fabric cluster stop` ends it."
        )
