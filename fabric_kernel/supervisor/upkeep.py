"""Watches the clock for the current sandbox: stops it when idle, and saves it before its time is up."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from fabric_kernel.config.log import explain
from fabric_kernel.errors import SandboxGoneError
from fabric_kernel.reporter import format_duration
from fabric_kernel.sandbox.capture import Taken, take_snapshot
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime
from fabric_kernel.sandbox.tasks import Tasks
from fabric_kernel.supervisor.absence import Absence, Gone, Parked
from fabric_kernel.supervisor.activity import Activity
from fabric_kernel.supervisor.early_copy import SNAPSHOT, EarlyCopy
from fabric_kernel.supervisor.history import History
from fabric_kernel.supervisor.idle import IdleTimer, idle_limit

_WARN_AHEAD = 600.0
_SAVE_AHEAD = 60.0
_MAX_TICK = 5.0


class Upkeep:
    def __init__(
        self, activity: Activity, history: History, tasks: Tasks, retire: Callable[[Absence, Reason], None]
    ) -> None:
        """`retire` ends the current sandbox in the background, and notes why the notebook has none."""
        self._activity, self._history, self._tasks, self._retire = activity, history, tasks, retire
        self._watching: asyncio.Task[None] | None = None
        self._saving: asyncio.Task[Taken] | None = None
        self._warned_of_losses = False
        self._warned_of_end = self._saved_as_of = 0.0
        activity.on_use.subscribe(self._give_way)

    def watch(self, runtime: Runtime | None) -> None:
        """Cells run there from now on."""
        if self._watching:
            self._watching.cancel()
        self._give_way()
        self._warned_of_end, self._watching = 0.0, None
        if isinstance(runtime, LiveSandbox) and (
            runtime.is_billed or runtime.is_disposable or runtime.deadline
        ):
            self._watching = self._tasks.start(self._run(runtime), f"Watching the time of {runtime.id}")

    def _give_way(self) -> None:
        """Cancel the idle warning and any running snapshot."""
        self._warned_of_losses = False
        if self._saving:
            self._saving.cancel()

    async def _run(self, sandbox: LiveSandbox) -> None:
        session, timer, early = sandbox.session, IdleTimer(sandbox), EarlyCopy(sandbox, self._history)
        while True:
            life = (sandbox.deadline or float("inf")) - sandbox.created
            await session.clock.sleep(min(_MAX_TICK, life / 20, (session.settings.idle_stop or life) / 10))
            try:
                with session.reporter.quietly():
                    await self._mind_the_deadline(sandbox, early)
                    await self._mind_the_bill(sandbox, timer)
            except Exception as error:  # Whatever it was, the bill must still be watched.
                session.reporter.warn(
                    f"Sandbox {sandbox.id} could not be saved, so it keeps running. {explain(error)}"
                )
                timer.restart()
                self._saved_as_of = session.clock.now()

    async def _mind_the_deadline(self, sandbox: LiveSandbox, early: EarlyCopy) -> None:
        deadline, reporter, clock = sandbox.deadline, sandbox.session.reporter, sandbox.session.clock
        if deadline is None:
            return
        left, life, is_ttl = (
            deadline - clock.now(),
            deadline - sandbox.created,
            deadline == sandbox.time_limit,
        )
        if left <= 0:
            # A provider's limit is for the link to find: a machine that slept through it may get a new one.
            if is_ttl:
                self._end_at_limit(sandbox)
            return
        only_pauses = sandbox.pauses_at_deadline and not is_ttl
        if left < min(_WARN_AHEAD, life / 2) and abs(deadline - self._warned_of_end) > _SAVE_AHEAD:
            self._warned_of_end = deadline
            reporter.warn(
                f"Sandbox {sandbox.id} is paused for a moment in {format_duration(left)}, by the plan. "
                "Fabric resumes it, with its variables and any running cell."
                if only_pauses
                else f"Sandbox {sandbox.id} ends in {format_duration(left)}, which can't be put off. Fabric "
                "saves it first, and interrupts a running cell for that. "
                f"`%fabric handoff {sandbox.label} --new` moves on."
            )
        if only_pauses:
            return
        if not is_ttl or sandbox.has_hard_ttl:  # A ttl waits for the last save. A provider does not.
            await early.keep_up(left - min(_WARN_AHEAD, life / 2))
        ahead = min(_SAVE_AHEAD + early.seconds_needed, life / 4)
        if deadline - clock.now() >= ahead or not sandbox.is_connected:
            return
        if not is_ttl and sandbox.is_busy and self._activity.last < deadline - ahead:
            self._end_at_limit(sandbox)
        elif self._saved_as_of < self._activity.last and await self._save(sandbox, SNAPSHOT):
            self._saved_as_of = clock.now()
            reporter.warn(f"Sandbox {sandbox.id} is about to end. Its state is in the snapshot {SNAPSHOT}.")

    def _end_at_limit(self, sandbox: LiveSandbox) -> None:
        cause = f"Sandbox {sandbox.id} on {sandbox.label} is gone: it reached its time limit."
        self._retire(Gone(sandbox.target, SandboxGoneError(cause)), Reason.TIME_LIMIT)

    async def _mind_the_bill(self, sandbox: LiveSandbox, timer: IdleTimer) -> None:
        last_used, reporter = self._activity.last, sandbox.session.reporter
        if self._watching is None or self._activity.in_cell or not await timer.is_due(last_used):
            return
        catalog = await sandbox.catalog()
        if self._activity.last != last_used or not (taken := await self._save(sandbox, "before-idle-stop")):
            return
        idle = format_duration(sandbox.session.clock.now() - last_used)
        lost = [entry["name"] for entry in (taken.manifest.variables or {})["not_carried"]]
        if lost and not self._warned_of_losses:
            self._warned_of_losses = True
            timer.restart()
            reporter.warn(
                f"Sandbox {sandbox.id} has been idle for {idle}, but keeps running, because a snapshot can't "
                f"carry {', '.join(lost)}. It stops in {format_duration(idle_limit(sandbox) or 0)} "
                "unless you run a cell. `idle_stop: off` in .fabric keeps it."
            )
            return
        reason = f"after {idle} without a cell"
        self._retire(Parked(sandbox.target, self._history.present, reason, catalog), Reason.IDLE)
        reporter.warn(f"Sandbox {sandbox.id} was saved and stopped {reason}. The next cell brings it back.")

    async def _save(self, sandbox: LiveSandbox, name: str) -> Taken | None:
        """Take a snapshot. None if a cell is running, or the notebook was used meanwhile."""

        async def save() -> Taken:
            await sandbox.ready()  # After a crash, the sandbox may have the only copy of the last autosave.
            with_files = await sandbox.sync_before_leaving()
            return await take_snapshot(
                sandbox.session, sandbox, files=with_files, brief=True, name=name, kind="safety"
            )

        if self._activity.in_cell:
            return None
        last_used = self._activity.last
        saving = self._saving = asyncio.create_task(save())
        await asyncio.wait([saving])
        if saving.cancelled():
            return None
        taken = saving.result()
        if self._activity.in_cell or self._activity.last != last_used:
            return None
        self._history.saved_as(taken.manifest.id)
        return taken
