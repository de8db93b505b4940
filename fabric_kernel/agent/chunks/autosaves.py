"""Decides when and how the kernel's state is captured. It needs no host, so a laptop may sleep."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from fabric_kernel.agent.chunks.checkpoints import REST_PER_SAVE, Checkpoint, Checkpoints, start
from fabric_kernel.agent.chunks.frozen import FrozenCopy
from fabric_kernel.agent.chunks.memory import available_memory, memory_of
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.layout import Layout
from fabric_kernel.common.requests import chunks as chunks_requests
from fabric_kernel.common.requests.chunks import Autosave, AutosaveNews, Step

# A cell that follows at once waits no longer than this, or than a twentieth of the unsaved work.
_PATIENCE, _WORK_PER_WAIT = 0.02, 20
# A program sends its next cell sooner than this. A person does not.
_PAUSE = 0.05
# The bindings hold the state meanwhile, and a program's next cell may be a slow round trip away.
_PAUSE_IN_A_CHAIN = 0.25
_FORK_SECONDS_PER_BYTE = 0.02 / (1 << 30)
# A kernel of at most this size is copied without a look at the free memory.
_SMALL_KERNEL = 100 << 20
_RETRY_COPIES_AFTER = 60.0
# In a run of simple cells, the whole state is still captured this often.
_LONGEST_CHAIN = 2.0
# The first save in a kernel does the imports.
_FIRST_SAVE_SLOWER = 10
# The last save may go on for this long without storing anything. Small objects are pickled in one run.
_LAST_SILENCE, _LAST_SILENCE_PER_BYTE = 5.0, 200 / (1 << 30)


class Autosaves:
    def __init__(
        self,
        operate: Callable[[str, dict[str, Any]], Awaitable[Any]],
        layout: Layout,
        working: Callable[[], AbstractAsyncContextManager[None]],
        on_saved: Callable[[Autosave | None, str | None], Awaitable[None]],
    ) -> None:
        """`operate` runs an operation in the kernel, and sends its request before it awaits anything."""
        self.pid: int | None = None
        """The kernel's process, while there is one."""
        self._operate, self._layout, self._working = operate, layout, working
        self._checkpoints = Checkpoints(working, on_saved, self._on_copy_failed)
        self._present: Step | None = None
        """The step that the kernel holds or is making, if the host has said."""
        self._order = 0
        self._version, self._captured_version = 0, 0
        """Counts of the requests that may have changed the state: all of them, and those in a checkpoint."""
        self._cell_began: float | None = None
        self._cell_ended = self._unsaved_seconds = self._pause_after_cell = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._capturing: asyncio.Task[None] | None = None
        self._last_save: asyncio.Task[None] | None = None
        self._walk_deadline: float | None = None
        """While the live objects are being saved, until when a cell that follows at once waits for that."""
        self._walk_seconds = self._rest_until = self._no_copies_until = self._last_failure = 0.0
        self._warm_pid: int | None = None
        self._failed_step: Step | None = None
        self._chain: tuple[Checkpoint, int, float] | None = None
        """The last checkpoint, the version that it holds, and when the last whole one was made."""

    def news(self) -> AsyncIterator[AutosaveNews]:
        return self._checkpoints.news()

    def chunk_lists(self) -> list[list[str]]:
        return [each.saved["chunks"] for each in self._checkpoints.all if each.saved]

    def copy_pids(self) -> list[int | None]:
        return [each.copy.pid for each in self._checkpoints.all if each.copy]

    def on_request(self, *, may_change: bool) -> None:
        """The host is sending the kernel something other than a cell, such as a widget's message."""
        self._give_way()
        self._version += may_change
        self._plan(_PAUSE)

    def on_cell_start(self, step: Step | None, *, is_saved_next: bool) -> None:
        """Code without a step, such as an editor's, counts as a change to the present one.

        `is_saved_next` says that a snapshot or a handoff follows, which a copy would only slow.
        """
        self._pause_after_cell = _PAUSE if is_saved_next else 0
        self._give_way()
        self._version += 1
        self._cell_began = time.monotonic()
        if step:
            self._present, self._order = step, step["order"]

    def on_cell_end(self, bindings: dict[str, Any] | None) -> None:
        """`bindings` are all that a simple cell changed."""
        self._cell_ended = time.monotonic()
        self._unsaved_seconds += self._cell_ended - (self._cell_began or self._cell_ended)
        self._cell_began = None
        last, version, began = self._chain or (None, 0, 0.0)
        follows_last = version == self._version - 1 and self._cell_ended - began < _LONGEST_CHAIN
        if last and follows_last and self._present and bindings is not None:
            link = Checkpoint(self._present, base=last.base or last, bindings=last.bindings | bindings)
            self._checkpoints.add_bindings(link)
            self._chain = link, self._version, began
            self._plan(_PAUSE_IN_A_CHAIN)
        else:
            self._plan(self._pause_after_cell)

    def on_kernel_end(self) -> None:
        self.pid = None
        self.forget_present()
        self._cell_began, self._no_copies_until, self._walk_seconds, self._rest_until = None, 0.0, 0.0, 0.0

    def name_present(self, step: Step) -> None:
        if step["order"] > self._order and step["id"] != (self._present and self._present["id"]):
            self._checkpoints.drop_after(step["id"])
            self._present, self._order = step, step["order"]
            self.on_request(may_change=True)

    def forget_present(self) -> None:
        """The state is about to be replaced, and belongs to no step until the host names one."""
        self._give_way()
        self._present, self._chain, self._unsaved_seconds = None, None, 0.0

    async def adopt(self, saving: Awaitable[dict[str, Any]]) -> dict[str, Any]:
        """A save that the user asked for serves as the present step's autosave, in place of a copy's."""
        step, version, checkpoints = self._present, self._version, self._checkpoints
        is_wanted = version != self._captured_version or any(each.copy for each in self._of_present())
        if not (step and is_wanted and self._cell_began is None):
            return await saving
        for each in self._of_present():
            if each.copy:
                checkpoints.drop(each)
        self._captured_version = version
        try:
            saved = await saving
        except BaseException:
            self.on_request(may_change=True)
            raise
        if self._present is step:
            self._unsaved_seconds = 0.0
            await checkpoints.record(Checkpoint(step, version), {"saved": saved})
        return saved

    async def finish(self, step: str) -> Autosave | None:
        if self._capturing and self._walk_deadline is None:
            await asyncio.wait([self._capturing])
        return await self._checkpoints.finish(step)

    async def finish_newest(self) -> Autosave | None:
        """The present state if the kernel is idle, else the newest one before it."""
        for _attempt in range(2):  # If a copy fails, the second walks the live objects.
            if self._capturing:
                await asyncio.wait([self._capturing])
            if self._is_due:
                self._rest_until = 0.0
                await asyncio.wait([self._begin()])
            newest = await self._checkpoints.finish(None)
            if not self._is_due:
                break
        return newest

    async def save_last(self, save: Callable[[float], Awaitable[dict[str, Any]]], *, again: bool) -> None:
        """`save` gets the seconds for which it may make no progress. Afterwards nothing more is captured."""

        async def work() -> None:
            async with self._working():
                await self._save_last(save, again)

        # Jupyter may kill the host meanwhile, and its watchdog then waits for the same save.
        if not self._last_save or self._last_save.done():
            self._last_save = asyncio.ensure_future(work())
        await asyncio.shield(self._last_save)

    async def _save_last(self, save: Callable[[float], Awaitable[dict[str, Any]]], again: bool) -> None:
        silence = _LAST_SILENCE + memory_of(self.pid) * _LAST_SILENCE_PER_BYTE
        self._give_way()
        if self._capturing:
            await asyncio.wait([self._capturing])
        is_saved = any(each.saved and each.version == self._version for each in self._of_present())
        try:
            if self._present and self._cell_began is None and self.pid and (again or not is_saved):
                self._present = {**self._present, "disk_limit": sys.maxsize}
                self._version += 1
                await self.adopt(save(silence))
        finally:
            self.forget_present()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._checkpoints.finish(None), silence)
            self._checkpoints.drop_copies()

    @property
    def _is_due(self) -> bool:
        is_idle = self._cell_began is None and self.pid is not None
        return is_idle and self._present is not None and self._version != self._captured_version

    def _of_present(self) -> list[Checkpoint]:
        present = self._present and self._present["id"]
        return [each for each in self._checkpoints.all if each.step["id"] == present]

    def _plan(self, pause: float) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._is_due:
            return
        size = memory_of(self.pid)
        cost = size * _FORK_SECONDS_PER_BYTE if self._may_copy else self._walk_seconds
        if cost > max(_PATIENCE, self._unsaved_seconds / _WORK_PER_WAIT):
            pause = max(_PAUSE, self._rest_until - time.monotonic())
        if pause:
            self._timer = asyncio.get_running_loop().call_later(pause, self._begin)
        else:
            self._begin()

    def _begin(self) -> asyncio.Task[None]:
        if not (self._capturing and self._walk_deadline is not None):  # A walk plans the next as it ends.
            self._capturing = start(self._capture())
        return self._capturing

    def _give_way(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._capturing and self._walk_deadline is not None:
            now = time.monotonic()
            wait = self._walk_deadline - now if now - self._cell_ended < _PAUSE else 0
            asyncio.get_running_loop().call_later(wait, self._capturing.cancel)

    @property
    def _may_copy(self) -> bool:
        return time.monotonic() >= self._no_copies_until and self._present is not self._failed_step

    async def _capture(self) -> None:
        if not (self._is_due and (step := self._present)):
            return
        version, before = self._version, self._captured_version
        try:
            self._captured_version = version
            if not (self._may_copy and await self._freeze(step)):
                self._captured_version = before
                await self._walk(step, version)
            else:
                asyncio.get_running_loop().call_later(_PAUSE, self._warm_up, version)
        except AgentError as error:
            if error.kind != "crash":  # The host hears of a crash from the kernel's service.
                self._checkpoints.report("error", str(error))

    def _warm_up(self, version: int) -> None:
        async def warm_up() -> None:
            with contextlib.suppress(AgentError):  # The kernel has crashed, which the host hears of.
                await self._operate(chunks_requests.warm_up.name, {})

        if self._version == version and self.pid:
            self._warm_pid = self.pid
            start(warm_up())

    async def _freeze(self, step: Step) -> bool:
        size = memory_of(self.pid)
        # The copy and the kernel may each come to own all of those pages, and saving takes more.
        if size > _SMALL_KERNEL and (room := available_memory()) is not None and room < 2 * size:
            self._no_copies_until = time.monotonic() + _RETRY_COPIES_AFTER / 10
            return False
        folder = os.path.join(self._layout.private, f"autosave-{os.urandom(6).hex()}")
        params = {"agent_pid": os.getpid(), "folder": folder, "limit": step["disk_limit"]}
        work, self._unsaved_seconds, checkpoint = (
            self._unsaved_seconds,
            0.0,
            Checkpoint(step, self._version, size=size),
        )
        self._chain = checkpoint, self._version, time.monotonic()
        if (pid := await self._operate(chunks_requests.freeze.name, params)) is None:
            self._no_copies_until = time.monotonic() + _RETRY_COPIES_AFTER
            self._unsaved_seconds, self._chain = self._unsaved_seconds + work, None
            return False
        self._rest_until = time.monotonic() + REST_PER_SAVE * size * _FORK_SECONDS_PER_BYTE
        checkpoint.copy = FrozenCopy(pid, folder)
        self._checkpoints.add_frozen(checkpoint, work)
        return True

    async def _walk(self, step: Step, version: int) -> None:
        async with self._working():
            if self._version != version:
                return
            began, checkpoint = time.monotonic(), Checkpoint(step, version)
            is_first, self._warm_pid = self._warm_pid != self.pid, self.pid
            patience = _PATIENCE * (_FIRST_SAVE_SLOWER if is_first else 1)
            self._walk_deadline = began + max(patience, self._unsaved_seconds / _WORK_PER_WAIT)
            try:
                params = {"limit": step["disk_limit"]}
                outcome = await self._operate(chunks_requests.save_unnoticed.name, params)
                self._captured_version, self._unsaved_seconds = max(version, self._captured_version), 0.0
            finally:
                now = time.monotonic()
                self._walk_deadline, self._walk_seconds = None, 0.0 if is_first else now - began
                self._rest_until = now + REST_PER_SAVE * self._walk_seconds
                self._plan(_PAUSE)
            lost = outcome.get("saved", {}).get("not_carried", ())
            if left_out := [each["name"] for each in lost if "which autosave" in each["reason"]]:
                self._checkpoints.report("left_out", ", ".join(left_out[:5]))
                checkpoint.version = None
            self._chain = (checkpoint, version, now) if "saved" in outcome else None
            await self._checkpoints.record(checkpoint, outcome)

    def _on_copy_failed(self, checkpoint: Checkpoint) -> bool:
        """Walk the live objects instead, if they still are that state. Returns whether they are."""
        now = time.monotonic()
        if now - self._last_failure < _RETRY_COPIES_AFTER:
            self._no_copies_until = now + _RETRY_COPIES_AFTER
        self._last_failure, self._failed_step = now, checkpoint.step
        if is_present := self._present is checkpoint.step and self.pid is not None:
            self.on_request(may_change=True)
        return is_present
