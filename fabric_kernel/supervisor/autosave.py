"""Saves the variables while the kernel is idle, and brings the newest save home."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from typing import Any

from fabric_kernel.errors import FabricError, KernelDiedError, SandboxGoneError
from fabric_kernel.reporting import format_bytes
from fabric_kernel.sandbox.box import Box
from fabric_kernel.sandbox.place import Place, Saved
from fabric_kernel.sandbox.site import Site
from fabric_kernel.sandbox.transfer import bring_home
from fabric_kernel.supervisor.history import History, Step

# A program that sends cell after cell does so sooner than this; a person never does.
_IDLE_AFTER = 0.04
_WORTH_SAVING_SECONDS = 1.0
_WORK_PER_SAVE = 20
_BATCH_SHARE = 0.01
_QUICK_SAVES, _QUICK_SAVE_EVERY = 6, 3.0
# A cell that took longer may have made more than a quick save could hold.
_QUICK_CELL = 0.2
_MAX_HELD = 10
_LEAST_COST = 0.02
# A kernel's first save also imports what saving needs, which says nothing of the next.
_WARM_UP = 0.5


class Autosaver:
    def __init__(self, site: Site, history: History) -> None:
        self.kernel_id = os.urandom(6).hex()
        self.place: Place | None = None
        """Where the present state is, while it can be saved."""
        self._site, self._history = site, history
        self._dirty = False
        self._unsaved_seconds = self._last_seconds = 0.0
        self._cost, self._warm_up = _LEAST_COST, _WARM_UP
        self._timer: asyncio.TimerHandle | None = None
        self._saving: asyncio.Task[None] | None = None
        self._homing: asyncio.Task[None] | None = None
        self._said: set[str] = set()
        self._rest_until = 0.0
        self._quick_saves_from = float("-inf")

    def details(self, cell: int) -> dict[str, Any]:
        """The manifest's fields that make a snapshot this notebook's newest autosave."""
        return {"kind": "autosave", "note": {"kernel_id": self.kernel_id, "cell": cell}}

    def changed(self, seconds: float = 0.0) -> None:
        """The variables may have changed, by work that took this long."""
        self._dirty = True
        self._unsaved_seconds += seconds
        self._last_seconds = seconds

    def unchanged(self) -> None:
        """The present step's save is what the kernel holds."""
        self._dirty, self._unsaved_seconds = False, 0.0

    def when_idle(self) -> None:
        if self._is_wanted and self._timer is None and self._saving is None:
            self._timer = asyncio.get_running_loop().call_later(_IDLE_AFTER, self._begin)

    def give_way(self) -> None:
        """Drop a save that is due or under way, without waiting for anything."""
        if self._timer:
            self._timer.cancel()
        if self._saving:
            self._saving.cancel()
        self._timer = self._saving = None

    async def before_cell(self, *, queued: bool, save_first: bool) -> None:
        """Give way, but between the cells of a run first save work that would hurt to lose."""
        from_program = self._timer is not None
        self.give_way()
        if not self._is_wanted:
            return
        if save_first:
            await self._save()
        elif self._unsaved_seconds > max(_WORTH_SAVING_SECONDS, _WORK_PER_SAVE * self._cost):
            if queued:
                await self._save()
            elif from_program and self._last_seconds > _WORTH_SAVING_SECONDS:
                await self._save_within(self._last_seconds * _BATCH_SHARE)
        elif from_program and not queued and self._may_save_quickly():
            await self._save_within(_LEAST_COST + self._warm_up)

    async def finish(self, seconds: float) -> None:
        """Use the last moments to bring the present state home."""
        self.give_way()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if self._is_wanted:
                    await self._save()
                if self._homing:
                    await asyncio.wait([self._homing])

    def move_to(self, place: Place | None) -> None:
        self.give_way()
        if self._homing:
            self._homing.cancel()
        self._history.leave_place()
        self.place, self._homing, self._rest_until = place, None, 0.0
        self._warm_up = _WARM_UP

    async def prune(self) -> None:
        site = self._site
        limit = site.settings.autosave_disk
        await asyncio.to_thread(site.store.prune_autosaves, site.notebook, self.kernel_id, limit)

    @property
    def _is_wanted(self) -> bool:
        if (
            not (self._dirty and self.place and self._site.settings.autosave)
            or time.monotonic() < self._rest_until
        ):
            return False
        return not isinstance(self.place, Box) or self.place.kernel.running

    def _may_save_quickly(self) -> bool:
        """A few cheap saves serve `undo` in a short run. More would slow a long run of quick cells."""
        now = time.monotonic()
        allowed_from = max(self._quick_saves_from, now - _QUICK_SAVES * _QUICK_SAVE_EVERY) + _QUICK_SAVE_EVERY
        is_near = isinstance(self.place, Box) and self.place.provider.local
        if not is_near or allowed_from > now or self._cost > _LEAST_COST or self._last_seconds > _QUICK_CELL:
            return False
        self._quick_saves_from = allowed_from
        return True

    def _begin(self) -> None:
        self._timer = None
        if self._is_wanted:
            self._saving = asyncio.create_task(self._save())

    async def _save_within(self, seconds: float) -> None:
        try:
            await asyncio.wait_for(self._save(), seconds)
        except TimeoutError:
            self._warm_up = 0.0

    async def _save(self) -> None:
        place, step, started = self.place, self._history.present, time.monotonic()
        assert place
        try:
            with self._site.reporter.quietly():
                saved = await place.save()
        except (KernelDiedError, SandboxGoneError):
            return  # The next cell tells of it.
        except (FabricError, OSError) as error:
            self._say_once(f"Autosave failed, so `undo` and crash recovery can't go back to here. {error}")
            return
        finally:
            if self._saving is asyncio.current_task():
                self._saving = None
        self._cost, self._warm_up = max(_LEAST_COST, time.monotonic() - started - self._warm_up), 0.0
        self.unchanged()
        if saved["bytes"] > (limit := self._site.settings.autosave_disk):
            # Only another save can show that they have shrunk, so one is tried now and then.
            self._rest_until = time.monotonic() + _WORK_PER_SAVE * self._cost
            self._say_once(
                f"Autosave is skipped while the variables take {format_bytes(saved['bytes'])}, more than "
                f"`autosave_disk` ({format_bytes(limit)}). Raise it in .fabric, or use `%fabric snapshot`."
            )
            await place.release(saved)
            return
        earlier, step.held, step.snapshot_id, step.blank = step.held, saved, None, False
        previous = self._homing
        self._homing = asyncio.create_task(self._settle(previous, place, step, saved, earlier))

    async def _settle(
        self,
        previous: asyncio.Task[None] | None,
        place: Place,
        step: Step,
        saved: Saved,
        earlier: Saved | None,
    ) -> None:
        """Bring a save home unless a newer one is waiting, and let go of old ones."""
        if previous:
            await previous
        try:
            if self._should_come_home(place, step, saved):
                with self._site.reporter.quietly():
                    taken = await bring_home(self._site, place, saved, **self.details(step.cell))
                if step.held is saved:
                    step.snapshot_id = taken.manifest.id
                await self.prune()
        except (KernelDiedError, SandboxGoneError):
            return
        except (FabricError, OSError) as error:
            self._say_once(f"The autosave could not be stored on this computer. {error}")
        for old in filter(None, [earlier, *self._surplus()]):
            await place.release(old)

    def _should_come_home(self, place: Place, step: Step, saved: Saved) -> bool:
        settings, size = self._site.settings, saved["bytes"]
        if not isinstance(place, Box) or place.provider.local:
            return step.held is saved
        if size > settings.autosave_home:
            self._say_once(
                f"Autosaves now stay in the sandbox: at {format_bytes(size)} they are over `autosave_home` "
                f"({format_bytes(settings.autosave_home)}). `%fabric snapshot` brings the state home."
            )
            return False
        return step.held is saved and step is self._history.newest_saved()

    def _surplus(self) -> list[Saved]:
        """Takes from the history the saves that the place need not hold any longer."""
        surplus, room = [], self._site.settings.autosave_disk
        for age, step in enumerate(step for step in reversed(self._history.steps) if step.held):
            assert step.held
            room -= step.held["bytes"]
            if age >= 2 and (step.snapshot_id or room < 0 or age >= _MAX_HELD):
                surplus.append(step.held)
                step.held = None
        return surplus

    def _say_once(self, text: str) -> None:
        if (topic := text[:16]) not in self._said:
            self._said.add(topic)
            self._site.reporter.notice(text)
