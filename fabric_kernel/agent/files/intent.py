"""Judges whether a path that has vanished from a shared machine's disk was meant to.

That a cell was running shows nothing: a server's clean-up job comes at night, when a training runs.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import posixpath
import threading
import time
from typing import NamedTuple

from fabric_kernel.agent.files.removal_log import FILE_NAME, PROGRAM_ENDED, WHOLE_PROJECT
from fabric_kernel.common.files.stamps import Stamp, parents
from fabric_kernel.common.files.tracker import Changes
from fabric_kernel.common.requests.files import Cause

_SECOND = 10**9
_PATIENCE = _SECOND
"""How long after the last of some deletions a program may end, or a successor appear, and explain them."""
_SLACK = _SECOND // 10
# A program that keeps its last few checkpoints deletes one this soon after it has begun another.
_ROTATION = 60 * _SECOND
# In a loop that starts more programs, one is always just ending.
_MAX_PROGRAMS = 20
_MAX_REMEMBERED, _MAX_LOG_BYTES = 200_000, 4 << 20


class Removals:
    """What the sandbox's `RemovalLog` holds."""

    def __init__(self, private_folder: str) -> None:
        self.program_ends: list[int] = []
        self._times: dict[str, int] = {}
        self._file, self._offset = os.path.join(private_folder, FILE_NAME), 0
        self._reading = threading.Lock()

    def refresh(self) -> None:
        """Blocks."""
        with self._reading, contextlib.suppress(FileNotFoundError), open(self._file, "rb") as file:
            if is_long := self._offset > _MAX_LOG_BYTES:
                os.unlink(self._file)
            file.seek(self._offset)
            entries, end, _ = file.read().rpartition(b"\0")
            self._offset = 0 if is_long else self._offset + len(entries + end)
            for when, _, path in (os.fsdecode(entry).partition(" ") for entry in entries.split(b"\0")):
                if when.isdigit() and path == PROGRAM_ENDED:
                    self.program_ends.append(int(when))
                elif when.isdigit():
                    self._times[path] = int(when)
            del self.program_ends[: -_MAX_PROGRAMS - 1]
            for path in list(itertools.islice(self._times, max(0, len(self._times) - _MAX_REMEMBERED))):
                del self._times[path]

    def explain(self, path: str, before: Stamp) -> bool:
        """Whether this version of the path, or a folder above it, was removed on purpose."""
        return any(
            self._times.get(each, -1) >= before.changed for each in (path, *parents(path), WHOLE_PROJECT)
        )


class _Gone(NamedTuple):
    before: Stamp
    after_time: int
    """It was still there at about this time."""
    in_cell: bool


class Intent:
    """For one watch. A span is a cell, or the time between two."""

    def __init__(self, removals: Removals) -> None:
        self._removals = removals
        self._gone: dict[str, _Gone] = {}
        self._last_deletion = self._cell_began = 0
        self._judged_cell_began = 0
        """An earlier cell's start, while its last changes have yet to be judged."""
        self._in_cell = False
        self._written: set[str] = set()
        self._versions: set[tuple[int, int]] = set()
        """The sizes and times of the span's new files, which a rename keeps."""
        self._grown: dict[str, int] = {}
        self._grown_kinds: dict[tuple[str, str], int] = {}
        """When a folder last got a new entry, and when one with a certain ending."""

    def cell_began(self) -> None:
        self._cell_began = time.time_ns()
        if not self._gone:
            self._begin_span(in_cell=True)

    def caught_up(self) -> None:
        """All that earlier cells deleted has been judged, so their programs explain nothing more."""
        self._judged_cell_began = self._cell_began

    def note(self, changes: Changes, *, since: int, in_cell: bool, before_cell: set[str]) -> None:
        """Take in what has changed `since`. The paths in `before_cell` were gone when the cell began."""
        now = time.time_ns()
        if in_cell != self._in_cell and not self._gone:
            self._begin_span(in_cell)
        for path, (before, stamp) in changes.items():
            if stamp is None and before:
                self._gone[path] = _Gone(before, since, in_cell and path not in before_cell)
                self._last_deletion = now
            elif stamp:
                self._gone.pop(path, None)
                self._written.add(path)
                if before is None:
                    self._versions.add((stamp.size, stamp.modified))
                    self._grown[posixpath.dirname(path)] = self._grown_kinds[_kind(path)] = now

    def can_judge(self, path: str) -> bool:
        gone = self._gone.get(path)
        is_over = time.time_ns() - self._last_deletion > _PATIENCE
        return is_over or gone is None or self._removals.explain(path, gone.before)

    def judge(self, paths: list[str]) -> dict[str, Cause]:
        """A folder, which holds no bytes, goes by what was in it."""
        causes: dict[str, Cause] = {path: self._judge(path) for path in paths}
        for cause in ("program", "cell"):
            above = {folder for path in paths if causes[path] == cause for folder in parents(path)}
            causes |= {folder: cause for folder in above if causes.get(folder, "cell") != "cell"}
        for path in paths:
            self._gone.pop(path, None)
        return causes

    def forget(self, path: str) -> None:
        self._gone.pop(path, None)
        self._written.discard(path)

    def _judge(self, path: str) -> Cause:
        if (gone := self._gone.get(path)) is None:
            return "other"
        if self._removals.explain(path, gone.before):
            return "cell"
        is_moved = not gone.before.is_folder and (gone.before.size, gone.before.modified) in self._versions
        # As when compiled code replaces the parts of a data set.
        is_succeeded = _kind(path)[1] and self._grown_kinds.get(_kind(path), 0) > gone.after_time - _PATIENCE
        if gone.in_cell and (is_moved or is_succeeded or self._program_ended_after(gone.after_time)):
            return "cell"
        folder = next((each for each in parents(path) if each not in self._gone), "")
        is_rotated = self._grown.get(folder, 0) > gone.after_time - _ROTATION
        return "program" if is_moved or is_rotated or path in self._written else "other"

    def _program_ended_after(self, moment: int) -> bool:
        ends = [end for end in self._removals.program_ends if end > self._judged_cell_began]
        return 0 < len(ends) <= _MAX_PROGRAMS and ends[-1] > moment - _SLACK

    def _begin_span(self, in_cell: bool) -> None:
        self._in_cell = in_cell
        self._written, self._versions, self._grown, self._grown_kinds = set(), set(), {}, {}


def _kind(path: str) -> tuple[str, str]:
    return posixpath.dirname(path), posixpath.splitext(path)[1]
