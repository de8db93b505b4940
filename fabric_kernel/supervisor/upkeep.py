"""Watches the clock for the current sandbox: stops it when idle, and saves it before its time is up."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING

from fabric_kernel.errors import FabricError, SandboxGoneError
from fabric_kernel.reporting import format_duration
from fabric_kernel.sandbox import ending
from fabric_kernel.sandbox.box import Box
from fabric_kernel.sandbox.transfer import Taken, take_snapshot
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

    def watch(self, box: Box | None) -> None:
        if self._watching and self._watching is not asyncio.current_task():
            self._watching.cancel()
        self.give_way()
        self._warned_of_end, self._watching = 0.0, None
        if box and (box.provider.billed or box.provider.leased or box.claim.deadline):
            self._watching = asyncio.create_task(self._run(box))

    def give_way(self) -> None:
        """The user is back."""
        self._warned_at = None
        if self._saving:
            self._saving.cancel()

    async def _run(self, box: Box) -> None:
        supervisor = self._supervisor
        while supervisor.box is box:
            life = (box.claim.deadline or float("inf")) - box.record.created
            await asyncio.sleep(min(_MAX_TICK, life / 20, (box.site.settings.idle_stop or life) / 10))
            try:
                with box.site.reporter.quietly():
                    await self._mind_the_deadline(box)
                    await self._mind_the_bill(box)
            except (FabricError, OSError) as error:
                if supervisor.box is box:
                    box.site.reporter.warn(
                        f"Sandbox {box.id} could not be saved, so it keeps running. {error}"
                    )
                    supervisor.last_active = self._saved_as_of = time.time()

    async def _mind_the_deadline(self, box: Box) -> None:
        supervisor, deadline = self._supervisor, box.claim.deadline
        if deadline is None:
            return
        left, life = deadline - time.time(), deadline - box.record.created
        if left <= 0:
            # A provider's limit is for the link to find: a machine that slept through it may get a new one.
            if deadline == box.record.until:
                self._time_is_up(box)
            return
        if left < min(_WARN_AHEAD, life / 2) and abs(deadline - self._warned_of_end) > _SAVE_AHEAD:
            self._warned_of_end = deadline
            box.site.reporter.warn(
                f"Sandbox {box.id} ends in {format_duration(left)}, which can't be put off. Fabric "
                f"takes a snapshot first if no cell is running. `%fabric handoff {box.label} --new` moves on."
            )
        due = left < min(_SAVE_AHEAD, life / 4) and self._saved_as_of < supervisor.last_active
        if due and box.kernel.running and not box.link.trouble and await self._save(box, "before-limit"):
            self._saved_as_of = time.time()
            box.site.reporter.warn(
                f"Sandbox {box.id} is about to end. Its state is in the snapshot before-limit."
            )

    async def _mind_the_bill(self, box: Box) -> None:
        supervisor, limit = self._supervisor, box.site.settings.idle_stop
        since = self._warned_at or supervisor.last_active
        if supervisor.box is not box or not box.provider.billed or box.record.machine.persistent:
            return
        if limit is None or supervisor.in_turn or time.time() - since < limit or box.link.trouble:
            return
        idle = format_duration(time.time() - supervisor.last_active)
        obstacle = "work is running in the background" if await box.is_at_work() else None
        if box.kernel.running and (self._warned_at or not obstacle):
            if not (taken := await self._save(box, "before-idle-stop")):
                return
            if lost := [entry["name"] for entry in (taken.manifest.variables or {})["not_carried"]]:
                obstacle = obstacle or f"a snapshot can't carry {', '.join(lost)}"
        elif (step := supervisor.history.newest_saved()) and step.held and not step.snapshot_id:
            obstacle = obstacle or "its kernel has ended, and only the sandbox has the last autosave"
        if obstacle and not self._warned_at:
            box.site.reporter.warn(
                f"Sandbox {box.id} has been idle for {idle} and is billed, because {obstacle}. It stops "
                f"in {format_duration(limit)} unless you run a cell. `idle_stop: off` in .fabric keeps it."
            )
            self._warned_at = time.time()
        else:
            await self._park(box, f"after {idle} without a cell")

    async def _save(self, box: Box, name: str) -> Taken | None:
        """None if the user came back meanwhile."""
        supervisor, active = self._supervisor, self._supervisor.last_active
        if supervisor.in_turn:
            return None
        saving = self._saving = asyncio.create_task(take_snapshot(box.site, box, name=name, kind="safety"))
        await asyncio.wait([saving])
        if saving.cancelled() or supervisor.in_turn or supervisor.last_active != active:
            return None
        step = supervisor.history.present
        step.snapshot_id, step.blank = saving.result().manifest.id, False
        return saving.result()

    async def _park(self, box: Box, reason: str) -> None:
        supervisor, active = self._supervisor, self._supervisor.last_active
        catalog = await box.catalog()
        at_home = [step for step in supervisor.history.steps if step.snapshot_id or step.blank]
        step = at_home[-1] if at_home else Step(0, blank=True)
        if not supervisor.in_turn and supervisor.last_active == active:
            self._retire(Parked(box.target, step, reason, catalog))
            box.site.reporter.warn(
                f"Sandbox {box.id} was saved and stopped {reason}. The next cell brings it back."
            )

    def _time_is_up(self, box: Box) -> None:
        cause = SandboxGoneError(f"Sandbox {box.id} on {box.label} is gone: it reached its time limit.")
        self._retire(Gone(box.target, cause))
        box.kernel.fail(cause)

    def _retire(self, absence: Absence) -> None:
        """End the current sandbox in the background."""
        supervisor = self._supervisor
        if box := supervisor.drop():
            supervisor.absence = absence
            supervisor.in_background(ending.retire(box))
