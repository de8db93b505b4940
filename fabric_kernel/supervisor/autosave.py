"""Saves the variables while the kernel is idle, and between cells where that is worth a wait."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections import deque

from fabric_kernel.errors import FabricError, KernelDiedError, SandboxGoneError
from fabric_kernel.reporter import format_bytes
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import Tasks
from fabric_kernel.supervisor.allowance import Allowance
from fabric_kernel.supervisor.history import History, Step
from fabric_kernel.supervisor.home_copies import HomeCopies, is_remote

# A program that sends cell after cell does so sooner than this; a person never does.
_IDLE_AFTER = 0.04
_WORTH_SAVING_SECONDS = 1.0
_WORK_PER_SAVE = 20
# One cell waits no longer for a save, unless it follows at once on a cell that took a hundred times that.
_PATIENCE, _SHARE_OF_A_CELL = 0.02, 0.01
_REMOTE_COST = 0.05
# A kernel's first save is slower, even once the imports are done.
_LONGEST_WARM_UP, _FIRST_PATIENCE = 0.5, 0.06


class Autosaver:
    def __init__(self, session: HostSession, history: History, tasks: Tasks) -> None:
        self.kernel_id = os.urandom(6).hex()
        self.runtime: Runtime | None = None
        """Where the present state is, while it can be saved."""
        self.is_warm = False
        """The kernel has imported what saving needs."""
        self.allowance = Allowance()
        self.home_copies = HomeCopies(session, history, tasks, self.kernel_id, self._say_once)
        self._session, self._history, self._tasks = session, history, tasks
        self._dirty = False
        self._unsaved_seconds = self._last_seconds = 0.0
        self._costs = deque([0.0], maxlen=2)
        """Durations of the last two saves, in seconds. One slow save may only have met a busy moment."""
        self._timer: asyncio.Task[None] | None = None
        self._saving: asyncio.Task[None] | None = None
        self._said: set[str] = set()
        self._rest_until = self._saving_since = 0.0

    def changed(self, seconds: float = 0.0) -> None:
        """The variables may have changed, by work that took this long."""
        self._dirty = True
        self._unsaved_seconds += seconds
        self._last_seconds = seconds

    def unchanged(self) -> None:
        """The present step's save is what the kernel holds."""
        self._dirty, self._unsaved_seconds = False, 0.0

    def kernel_changed(self) -> None:
        self.is_warm = False

    def when_idle(self) -> None:
        if self._is_wanted and self._timer is None and self._saving is None:
            self._timer = self._tasks.start(self._save_when_idle(), "Autosave")

    def give_way(self) -> None:
        """Drop a save that is due or under way, without waiting for anything."""
        if self._timer:
            self._timer.cancel()
        if self._saving:
            self._saving.cancel()
        self._timer = self._saving = None

    async def before_cell(self, *, queued: bool, save_first: bool, has_code: bool) -> None:
        """Save what must be saved, or what the allowance covers. Then give way.

        A cell without code needs no save: a command that replaces the state saves that itself.
        """
        is_much = self._unsaved_seconds > max(_WORTH_SAVING_SECONDS, _WORK_PER_SAVE * self._costs[-1])
        patience = max(_PATIENCE, _SHARE_OF_A_CELL * self._last_seconds if self._timer else 0.0)
        try:
            if not (self._is_wanted and (has_code or save_first)):
                return
            if save_first or (queued and is_much):
                await asyncio.wait([self._saving or self._begin()])
            elif patience > min(self._costs) and self.allowance.remains():
                await self._save_from_allowance(patience)
        finally:
            self.give_way()

    def forget(self, step: Step) -> None:
        """Nothing will go back to what was saved of `step`, so its runtime may let go of it."""
        if self.runtime:
            self.home_copies.replace(self.runtime, step, None)

    async def finish(self, seconds: float) -> None:
        """Use the last moments to bring the present state home."""
        self.give_way()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if self._is_wanted:
                    await self._save()
                await self.home_copies.finish()

    def move_to(self, runtime: Runtime | None) -> None:
        self.give_way()
        self.home_copies.cancel()
        self._history.leave_runtime()
        self.runtime, self._rest_until = runtime, 0.0
        self._costs = deque([_REMOTE_COST if is_remote(runtime) else 0.0], maxlen=2)

    @property
    def _is_wanted(self) -> bool:
        if (
            not (self._dirty and self.runtime and self._session.settings.autosave)
            or time.monotonic() < self._rest_until
        ):
            return False
        return not isinstance(self.runtime, LiveSandbox) or self.runtime.has_kernel

    async def _save_when_idle(self) -> None:
        await self._session.clock.sleep(_IDLE_AFTER)
        self._timer = None
        self.home_copies.resume()
        if self._is_wanted:
            self._begin()

    def _begin(self) -> asyncio.Task[None]:
        self.give_way()
        self._saving, self._saving_since = self._tasks.start(self._save(), "Autosave"), time.monotonic()
        return self._saving

    async def _save_from_allowance(self, seconds: float) -> None:
        if self.is_warm or self._saving:
            with self.allowance.spending():
                await self._save_within(seconds)
            return
        self.give_way()
        await self._warm_up()
        if self._is_wanted:
            await self._save_within(max(seconds, _FIRST_PATIENCE))

    async def _save_within(self, seconds: float) -> None:
        """A save that is under way goes on, and the time that it has had counts."""
        self.home_copies.pause()
        saving = self._saving or self._begin()
        await asyncio.wait([saving], timeout=self._saving_since + seconds - time.monotonic())

    async def _warm_up(self) -> None:
        """An empty save does the imports, whose time says nothing of the next save's."""
        if not self.is_warm and (runtime := self.runtime):
            with contextlib.suppress(FabricError, OSError):
                async with asyncio.timeout(_LONGEST_WARM_UP):
                    await runtime.release(await runtime.save([]))
            self.is_warm = True

    async def _save(self) -> None:
        runtime, step = self.runtime, self._history.present
        assert runtime
        try:
            await self._warm_up()
            started = self._saving_since = time.monotonic()
            with self._session.reporter.quietly():
                saved = await runtime.save()
        except (KernelDiedError, SandboxGoneError):
            return  # The next cell tells of it.
        except (FabricError, OSError) as error:
            self._say_once(f"Autosave failed, so `undo` and crash recovery can't go back to here. {error}")
            return
        finally:
            if self._saving is asyncio.current_task():
                self._saving = None
        self._costs.append(time.monotonic() - started)
        self.unchanged()
        if saved["bytes"] > (limit := self._session.settings.autosave_disk):
            # Only another save can show that they have shrunk, so one is tried now and then.
            self._rest_until = time.monotonic() + _WORK_PER_SAVE * self._costs[-1]
            self._say_once(
                f"Autosave is skipped while the variables take {format_bytes(saved['bytes'])}, more than "
                f"`autosave_disk` ({format_bytes(limit)}). Raise it in .fabric, or use `%fabric snapshot`."
            )
            await runtime.release(saved)
            return
        self.home_copies.replace(runtime, step, saved)

    def _say_once(self, text: str) -> None:
        if (topic := text[:16]) not in self._said:
            self._said.add(topic)
            self._session.reporter.notice(text)
