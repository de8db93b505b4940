"""Decides whether a change that came to a shared folder during a cell is that cell's work."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from fabric_kernel.common.files.databases import WAL
from fabric_kernel.common.files.draft import Draft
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
# What programs write and people don't edit. A file of any other kind may be a person's.
_OUTPUT = re.compile(
    r"\.(bin|ckpt|pth?|safetensors|onnx|keras|pb|h5|hdf5|np[yz]|pkl|pickle|joblib|parquet|arrow|feather"
    r"|db|sqlite3?|duckdb|log|o|so|index|data-\d+-of-\d+)$|\.tfevents\.",
    re.IGNORECASE,
)
_SOURCE = re.compile(r"\.(py[ix]?|r|jl|sql|sh|cc?|cpp|h|hpp|cu|rs|go|java|js|ts|css|tex)$", re.IGNORECASE)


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
            # On a full disk, changes are judged without the witness.
            with contextlib.suppress(OSError), Tree(str(self._private)) as tree:
                draft = Draft(tree, FOLDERS_FILE, Stamp(0o644))
                try:
                    draft.write(json.dumps(list(watched)).encode())
                    draft.commit(FOLDERS_FILE)
                finally:
                    draft.discard()
                self._watched = watched

    def forget_testimony(self) -> None:
        if self._private:
            with contextlib.suppress(OSError):  # Most cells leave none.
                os.unlink(f"{self._private}/{TESTIMONY_FILE}")

    def work_of(self, span: Span, changes: Changes) -> Changes:
        """Those of the changes in `span` that are the notebook's own."""
        if span.is_upload or not changes:
            return changes
        testimony = self._hear()

        def is_ours(path: str) -> bool:
            if not testimony.paths.isdisjoint((path, path + WAL, *parents(path))):
                return True
            # What stands in a new folder goes by who made that.
            old_folder = next(itertools.filterfalse(changes.__contains__, parents(path)), "")
            if testimony.complete and old_folder in self._watched:
                return False
            return not self._may_be_an_edit(path, span, changes)

        return {path: change for path, change in changes.items() if is_ours(path)}

    def _may_be_an_edit(self, path: str, span: Span, changes: Changes) -> bool:
        before, after = changes[path]
        if not after or not span.began + _MARGIN < after.changed < span.ended - _MARGIN:
            return False
        if before is not None and self._authorship.wrote(path, before):
            return _SOURCE.search(path) is not None
        return _OUTPUT.search(path) is None

    def _hear(self) -> _Testimony:
        """Read the last cell's testimony. A sandbox that lies gains nothing: it could write those files."""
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
