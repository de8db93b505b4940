"""Watches the clock for the current sandbox: stops it when idle, and saves it before its time is up."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING

from fabric_kernel.errors import FabricError, SandboxGoneError
from fabric_kernel.migration.capture import Taken, take_snapshot
from fabric_kernel.reporter import format_duration
from fabric_kernel.sandbox.lifetime import ending
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.supervisor.history import Step
from fabric_kernel.supervisor.recovery import Absence, Gone, Parked

if TYPE_CHECKING:
    from fabric_kernel.supervisor.supervisor import Supervisor

_WARN_AHEAD = 600.0
_SAVE_AHEAD = 60.0
_MAX_TICK = 5.0


class Upkeep:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._watching: asyncio.Task[None] | None = None
        self._saving: asyncio.Task[Taken] | None = None
        self._warned_at: float | None = None
        self._warned_of_end = 0.0
        self._saved_as_of = 0.0

    def watch(self, sandbox: LiveSandbox | None) -> None:
        if self._watching and self._watching is not asyncio.current_task():
            self._watching.cancel()
        self.give_way()
        self._warned_of_end, self._watching = 0.0, None
        if sandbox and (sandbox.provider.billed or sandbox.provider.leased or sandbox.claim.deadline):
            self._watching = asyncio.create_task(self._run(sandbox))

    def give_way(self) -> None:
        """The user is back."""
        self._warned_at = None
        if self._saving:
            self._saving.cancel()

    async def _run(self, sandbox: LiveSandbox) -> None:
        supervisor = self._supervisor
        while supervisor.sandbox is sandbox:
            life = (sandbox.claim.deadline or float("inf")) - sandbox.record.created
            await asyncio.sleep(min(_MAX_TICK, life / 20, (sandbox.session.settings.idle_stop or life) / 10))
            try:
                with sandbox.session.reporter.quietly():
                    await self._mind_the_deadline(sandbox)
                    await self._mind_the_bill(sandbox)
            except (FabricError, OSError) as error:
                if supervisor.sandbox is sandbox:
                    sandbox.session.reporter.warn(
                        f"Sandbox {sandbox.id} could not be saved, so it keeps running. {error}"
                    )
                    supervisor.last_active = self._saved_as_of = time.time()

    async def _mind_the_deadline(self, sandbox: LiveSandbox) -> None:
        supervisor, deadline = self._supervisor, sandbox.claim.deadline
        if deadline is None:
            return
        left, life = deadline - time.time(), deadline - sandbox.record.created
        if left <= 0:
            # A provider's limit is for the link to find: a machine that slept through it may get a new one.
            if deadline == sandbox.record.until:
                self._time_is_up(sandbox)
            return
        if left < min(_WARN_AHEAD, life / 2) and abs(deadline - self._warned_of_end) > _SAVE_AHEAD:
            self._warned_of_end = deadline
            sandbox.session.reporter.warn(
                f"Sandbox {sandbox.id} ends in {format_duration(left)}, which can't be put off. Fabric "
                f"takes a snapshot first if no cell is running. "
                f"`%fabric handoff {sandbox.label} --new` moves on."
            )
        due = left < min(_SAVE_AHEAD, life / 4) and self._saved_as_of < supervisor.last_active
        if (
            due
            and sandbox.kernel.running
            and not sandbox.link.trouble
            and await self._save(sandbox, "before-limit")
        ):
            self._saved_as_of = time.time()
            sandbox.session.reporter.warn(
                f"Sandbox {sandbox.id} is about to end. Its state is in the snapshot before-limit."
            )

    async def _mind_the_bill(self, sandbox: LiveSandbox) -> None:
        supervisor, limit = self._supervisor, sandbox.session.settings.idle_stop
        since = self._warned_at or supervisor.last_active
        if (
            supervisor.sandbox is not sandbox
            or not sandbox.provider.billed
            or sandbox.record.machine.persistent
        ):
            return
        if limit is None or supervisor.in_turn or time.time() - since < limit or sandbox.link.trouble:
            return
        idle = format_duration(time.time() - supervisor.last_active)
        obstacle = "work is running in the background" if await sandbox.is_at_work() else None
        if sandbox.kernel.running and (self._warned_at or not obstacle):
            if not (taken := await self._save(sandbox, "before-idle-stop")):
                return
            if lost := [entry["name"] for entry in (taken.manifest.variables or {})["not_carried"]]:
                obstacle = obstacle or f"a snapshot can't carry {', '.join(lost)}"
        elif (step := supervisor.history.newest_saved()) and step.held and not step.snapshot_id:
            obstacle = obstacle or "its kernel has ended, and only the sandbox has the last autosave"
        if obstacle and not self._warned_at:
            sandbox.session.reporter.warn(
                f"Sandbox {sandbox.id} has been idle for {idle} and is billed, because {obstacle}. It stops "
                f"in {format_duration(limit)} unless you run a cell. `idle_stop: off` in .fabric keeps it."
            )
            self._warned_at = time.time()
        else:
            await self._park(sandbox, f"after {idle} without a cell")

    async def _save(self, sandbox: LiveSandbox, name: str) -> Taken | None:
        """None if the user came back meanwhile."""
        supervisor, active = self._supervisor, self._supervisor.last_active
        if supervisor.in_turn:
            return None
        saving = self._saving = asyncio.create_task(
            take_snapshot(sandbox.session, sandbox, name=name, kind="safety")
        )
        await asyncio.wait([saving])
        if saving.cancelled() or supervisor.in_turn or supervisor.last_active != active:
            return None
        step = supervisor.history.present
        step.snapshot_id, step.blank = saving.result().manifest.id, False
        return saving.result()

    async def _park(self, sandbox: LiveSandbox, reason: str) -> None:
        supervisor, active = self._supervisor, self._supervisor.last_active
        catalog = await sandbox.catalog()
        at_home = [step for step in supervisor.history.steps if step.snapshot_id or step.blank]
        step = at_home[-1] if at_home else Step(0, blank=True)
        if not supervisor.in_turn and supervisor.last_active == active:
            self._retire(Parked(sandbox.target, step, reason, catalog))
            sandbox.session.reporter.warn(
                f"Sandbox {sandbox.id} was saved and stopped {reason}. The next cell brings it back."
            )

    def _time_is_up(self, sandbox: LiveSandbox) -> None:
        cause = SandboxGoneError(
            f"Sandbox {sandbox.id} on {sandbox.label} is gone: it reached its time limit."
        )
        self._retire(Gone(sandbox.target, cause))
        sandbox.kernel.fail(cause)

    def _retire(self, absence: Absence) -> None:
        """End the current sandbox in the background."""
        supervisor = self._supervisor
        if sandbox := supervisor.drop():
            supervisor.absence = absence
            supervisor.in_background(ending.retire(sandbox))
