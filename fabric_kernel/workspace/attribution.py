"""Decides whether a change that came to a shared folder during a cell is that cell's work."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import posixpath
from pathlib import Path
from typing import NamedTuple

from fabric_kernel.common.files.stamps import Stamp, parents
from fabric_kernel.common.files.tracker import Changes
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.common.layout import FOLDERS_FILE, TESTIMONY_FILE
from fabric_kernel.workspace.authorship import Authorship

# A cell that follows a change of folders waits some 20 µs for each.
_MAX_FOLDERS = 500
_MAX_TESTIMONY = 16 << 20
# Cells set things up as they begin, and store results as they end. People save at any time.
_MARGIN = 10**9
_SOURCE = frozenset(
    ".py .pyi .pyx .r .jl .sql .sh .c .h .cc .cpp .hpp .cu .rs .go .java .js .ts .css .tex".split()  # noqa: SIM905
)
_TEXT = frozenset(
    ".txt .md .rst .json .yaml .yml .toml .ini .cfg .conf .html .xml makefile dockerfile".split()  # noqa: SIM905
)


class Span(NamedTuple):
    """When a cell, a command or an upload ran, in nanoseconds."""

    began: int
    ended: int
    is_upload: bool


class _Testimony(NamedTuple):
    paths: frozenset[str] = frozenset()
    """What the kernel's process changed last. A folder stands for all that it holds."""
    complete: bool = False
    """No other process of the cell's can have written."""


class Attribution:
    def __init__(self, private: Path | None, authorship: Authorship) -> None:
        """`private` is the folder through which the sandbox's `Witness` is heard, if there is one."""
        self._private, self._authorship = private, authorship
        self._watched: set[str] = set()

    def watch(self, known: dict[str, Stamp]) -> None:
        """Have the witness watch the shallowest of the workspace's folders, from the next cell on."""
        folders = sorted((path for path, stamp in known.items() if stamp.is_folder), key=_depth)
        watched = {"", *folders[:_MAX_FOLDERS]}
        if self._private and watched != self._watched:
            with contextlib.suppress(OSError), Tree(str(self._private)) as tree:
                draft = tree.draft(FOLDERS_FILE, Stamp(0o644))
                try:
                    draft.write(json.dumps(list(watched)).encode())
                    draft.commit(FOLDERS_FILE)
                finally:
                    draft.discard()
                self._watched = watched

    def forget_testimony(self) -> None:
        if self._private:
            with contextlib.suppress(OSError):
                os.unlink(f"{self._private}/{TESTIMONY_FILE}")

    def work_of(self, span: Span, changes: Changes) -> Changes:
        """Those of the changes in `span` that are the notebook's own."""
        if span.is_upload or not changes:
            return changes
        testimony = self._hear()

        def is_ours(path: str) -> bool:
            if not testimony.paths.isdisjoint((path, *parents(path))):
                return True
            # What stands in a new folder goes by who made that.
            old_folder = next(itertools.filterfalse(changes.__contains__, parents(path)), "")
            if testimony.complete and old_folder in self._watched:
                return False
            return not self._looks_like_an_edit(path, span, changes)

        return {path: change for path, change in changes.items() if is_ours(path)}

    def _looks_like_an_edit(self, path: str, span: Span, changes: Changes) -> bool:
        before, after = changes[path]
        folder, name = posixpath.split(path)
        if not after or folder in changes or not span.began + _MARGIN < after.changed < span.ended - _MARGIN:
            return False
        kind = (posixpath.splitext(name)[1] or name).lower()
        is_someone_elses = before is not None and not self._authorship.wrote(path, before)
        return kind in _SOURCE or (kind in _TEXT and is_someone_elses)

    def _hear(self) -> _Testimony:
        """A sandbox that lies gains nothing: it could have written those files."""
        if self._private:
            with (
                contextlib.suppress(OSError, ValueError, RecursionError),
                Tree(str(self._private)) as tree,
                tree.open(TESTIMONY_FILE, settle=False)[0] as file,
            ):
                match json.loads(file.read(min(_MAX_TESTIMONY, os.fstat(file.fileno()).st_size))):
                    case {"paths": list() as paths, "complete": bool() as complete}:
                        return _Testimony(frozenset(path for path in paths if type(path) is str), complete)
        return _Testimony()


def _depth(path: str) -> int:
    return path.count("/")
