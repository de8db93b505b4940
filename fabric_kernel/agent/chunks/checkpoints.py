"""The states that a kernel's cells left: each is frozen in a copy of the kernel, then saved or dropped."""

from __future__ import annotations

import asyncio
import bisect
import itertools
import sys
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

from fabric_kernel.agent.chunks.frozen import FrozenCopy
from fabric_kernel.agent.chunks.memory import available_memory
from fabric_kernel.common.requests.chunks import Autosave, AutosaveNews, Outcome, Step

REST_PER_SAVE = 12
"""Saving pauses for this many times its CPU time, unless cells have worked for longer."""
_MAX_SAVED, _MAX_FROZEN, _MAX_FROZEN_LARGE = 20, 8, 2
_SMALL_SAVE_SECONDS = 0.25
_FREE_REST = 1.0
# Frozen copies wait for a pause between cells, but not for ever.
_PAUSE, _LONGEST_RUN = 0.04, 2.0
_WATCH_EVERY = 0.2
_LOW_MEMORY = 128 << 20

_serials = itertools.count(1)
_tasks: set[asyncio.Task[Any]] = set()


def start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Run in the background. A failure goes to the agent's log."""

    def finish(task: asyncio.Task[None]) -> None:
        _tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            traceback.print_exception(error, file=sys.__stderr__)

    _tasks.add(task := asyncio.ensure_future(work))
    task.add_done_callback(finish)
    return task


@dataclass(eq=False)
class Checkpoint:
    step: Step
    version: int | None = None
    """Counts the requests that had changed the state. None if it leaves out what a snapshot would have."""
    copy: FrozenCopy | None = None
    size: int = 0
    """The bytes of memory that the kernel used."""
    saving: asyncio.Task[None] | None = None
    saved: dict[str, Any] | None = None
    base: Checkpoint | None = None
    """After simple cells, the checkpoint before them. It and `bindings` then stand for this one."""
    bindings: dict[str, Any] = field(default_factory=dict)
    serial: int = field(default_factory=lambda: next(_serials))

    def describe(self) -> Autosave | None:
        if (saved := (self.base or self).saved) is None:
            return None
        if self.bindings:
            carried = list(dict.fromkeys([*saved["carried"], *self.bindings]))
            saved = {**saved, "carried": carried, "bindings": self.bindings}
        return {
            "step": self.step["id"],
            "cell": self.step["cell"],
            "serial": self.serial,
            "saved": saved,
        }


class Checkpoints:
    def __init__(
        self,
        working: Callable[[], AbstractAsyncContextManager[None]],
        on_saved: Callable[[Autosave | None, str | None], Awaitable[None]],
        on_copy_failed: Callable[[Checkpoint], bool],
    ) -> None:
        """`working` keeps chunks from collection. `on_saved` gets the autosave if it is the newest.

        `on_copy_failed` returns whether that state will be saved in another way.
        """
        self.all: list[Checkpoint] = []
        """Oldest first."""
        self.is_small = True
        """Whether the last copy saved quickly."""
        self._working, self._on_saved, self._on_copy_failed = working, on_saved, on_copy_failed
        self._problems: dict[str, str] = {}
        self._news = asyncio.Event()
        self._tending: asyncio.Task[None] | None = None
        self._rest_until = self._last_added = 0.0

    async def news(self) -> AsyncIterator[AutosaveNews]:
        while True:
            changed = self._news
            yield {
                "saved": {
                    each.step["id"]: {"serial": each.serial, "bytes": each.saved["bytes"]}
                    for each in self.all
                    if each.saved
                },
                "problems": self._problems,
            }
            await changed.wait()

    def report(self, topic: str, text: str) -> None:
        if topic not in self._problems:
            self._problems[topic] = text
            self._announce()

    def add_frozen(self, checkpoint: Checkpoint, work_seconds: float) -> None:
        """`work_seconds` of cells went into it, which shortens the rest before the next save."""
        self._rest_until -= REST_PER_SAVE * work_seconds if work_seconds > 1 else 0
        self._last_added = time.monotonic()
        for twin in self._frozen():
            if twin.step["id"] == checkpoint.step["id"]:
                self.drop(twin)
        self._insert(checkpoint)
        is_light = self.is_small and checkpoint.size < 500 << 20
        for old in self._frozen()[: -(_MAX_FROZEN if is_light else _MAX_FROZEN_LARGE)]:
            self.drop(old)
        if not self._tending or self._tending.done():
            self._tending = start(self._tend())

    def add_bindings(self, checkpoint: Checkpoint) -> None:
        self._last_added = time.monotonic()
        self.all.append(checkpoint)
        for old in [each for each in self.all if each.base][:-_MAX_SAVED]:
            self.drop(old)

    async def record(self, checkpoint: Checkpoint, outcome: Outcome) -> None:
        """Take in an attempt to save. The caller is `working`."""
        if checkpoint not in self.all:
            self._insert(checkpoint)
        checkpoint.copy, checkpoint.saved = None, outcome.get("saved")
        if checkpoint.saved is None or checkpoint.saved["bytes"] > checkpoint.step["disk_limit"]:
            self.all.remove(checkpoint)
            if "thread" in outcome:
                self.report("thread", outcome["thread"])
            elif "error" in outcome:
                self.report("error", outcome["error"])
            else:
                self.report("too_large", "")
            await self._on_saved(None, None)
            return
        self._drop_surplus(checkpoint)
        self._announce()
        is_newest = checkpoint is next(each for each in reversed(self.all) if each.saved)
        try:
            await self._on_saved(checkpoint.describe() if is_newest else None, checkpoint.step["keep_as"])
        except OSError as error:
            self.report("not_kept", f"{error.strerror}.")

    async def finish(self, step: str | None) -> Autosave | None:
        """The newest autosave of this step, or of any, saving frozen copies as needed."""
        for checkpoint in reversed(list(self.all)):
            if step in (None, checkpoint.step["id"]) and checkpoint in self.all:
                whole = checkpoint.base or checkpoint
                if whole.copy and whole in self.all:
                    await asyncio.wait([self._begin(whole)])
                if whole.saved and whole in self.all:
                    return checkpoint.describe()
        return None

    def drop(self, checkpoint: Checkpoint) -> None:
        self.all.remove(checkpoint)
        if checkpoint.copy and checkpoint.saving:
            checkpoint.saving.cancel()
        if checkpoint.copy:
            checkpoint.copy.discard()

    def drop_copies(self) -> None:
        for each in [each for each in self.all if each.copy]:
            self.drop(each)

    def drop_after(self, step: str) -> None:
        """The steps after this one have been undone."""
        ids = [each.step["id"] for each in self.all]
        for undone in self.all[len(ids) - ids[::-1].index(step) :] if step in ids else ():
            self.drop(undone)

    def _insert(self, checkpoint: Checkpoint) -> None:
        """The kernel's answer about a checkpoint may come after the end of the next cell."""
        bisect.insort(self.all, checkpoint, key=lambda each: each.serial)

    def _frozen(self) -> list[Checkpoint]:
        return [each for each in self.all if each.copy and not each.saving]

    def _begin(self, checkpoint: Checkpoint) -> asyncio.Task[None]:
        checkpoint.saving = checkpoint.saving or start(self._save(checkpoint))
        return checkpoint.saving

    async def _save(self, checkpoint: Checkpoint) -> None:
        copy = checkpoint.copy
        assert copy
        async with self._working():
            outcome = await copy.save()
            self.is_small = copy.cpu_seconds < _SMALL_SAVE_SECONDS
            rest = 0 if self.is_small else REST_PER_SAVE * copy.cpu_seconds - _FREE_REST
            self._rest_until = time.monotonic() + rest
            if "error" in outcome and self._on_copy_failed(checkpoint):
                self.all.remove(checkpoint)
            else:
                await self.record(checkpoint, outcome)

    async def _tend(self) -> None:
        """Save the frozen copies one at a time, and end them all if the kernel needs their memory."""
        last_save = last_look = time.monotonic()
        while copies := [each for each in self.all if each.copy]:
            now, saving = time.monotonic(), [each.saving for each in copies if each.saving]
            if now - last_look >= _WATCH_EVERY:
                last_look, room = now, available_memory()
                if room is not None and room < max(_LOW_MEMORY, copies[-1].size // 2):
                    for each in copies:
                        self.drop(each)
                        self._on_copy_failed(each)
                    continue
            is_pause = now - self._last_added >= _PAUSE
            if saving:
                await asyncio.wait(saving, timeout=_WATCH_EVERY)
                last_save = time.monotonic()
            elif now < self._rest_until:
                await asyncio.sleep(min(_WATCH_EVERY, self._rest_until - now))
            elif is_pause or now - last_save >= _LONGEST_RUN:
                # In order where that is cheap, so that the host can store the last two in order.
                last_two = [
                    each for each in [c for c in self.all if not c.base][-2:] if each.copy and self.is_small
                ]
                self._begin(last_two[0] if last_two else copies[-1])
            else:
                await asyncio.sleep(_PAUSE / 2)

    def _drop_surplus(self, newcomer: Checkpoint) -> None:
        room, seen = newcomer.step["disk_limit"], set[str]()
        for each in [each for each in reversed(self.all) if each.saved]:
            assert each.saved
            if each.step["id"] not in seen:
                room -= each.saved["bytes"]
            # The last two stay whatever their size, or `undo` would have nothing to go back to.
            if each.step["id"] in seen or (len(seen) >= 2 and (room < 0 or len(seen) >= _MAX_SAVED)):
                self.drop(each)
            seen.add(each.step["id"])

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()
