"""Keeps up with a folder: through inotify or FSEvents where that works, else by scanning."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from typing import TYPE_CHECKING

from fabric_kernel.common.files.databases import COMPANIONS, database_of, is_companion
from fabric_kernel.common.files.inotify import Inotify
from fabric_kernel.common.files.stamps import Filter, Stamp, parents, walk
from fabric_kernel.common.files.tree import Tree

if TYPE_CHECKING:
    from fabric_kernel.common.files.fsevents import FSEvents

Changes = dict[str, tuple[Stamp | None, Stamp | None]]
"""By path, the stamp before and the stamp now."""

# Without notices, a limited tracker scans no more than a second's worth.
_MAX_AT_EVERY_LOOK = 100_000
# FSEvents takes some milliseconds to answer, and a scan of fewer entries is as quick.
_WORTH_FSEVENTS = 2000


class Tracker:
    """For one thread at a time."""

    def __init__(self, root: str, include: Filter, *, limit: int | None = None, on_host: bool = True) -> None:
        """A scan stops after `limit` entries, the shallowest first."""
        self.known: dict[str, Stamp] = {}
        self.files = self.bytes = 0
        """The totals of `known`, unless the caller writes to that."""
        self.complete = True
        """Whether every scan has stayed within the limit."""
        self._root, self._include, self._limit = root, include, limit
        self._touched = {""}
        self._may_use_fsevents = on_host and sys.platform == "darwin"
        self._notices: Inotify | FSEvents | None = None
        with contextlib.suppress(OSError):  # Without inotify, every look is a scan.
            self._notices = Inotify(root, other_machines=on_host)

    @property
    def descriptor(self) -> int | None:
        """Readable when something has changed. None where only a scan can tell."""
        return self._notices.descriptor if self._notices else None

    def quiet(self) -> bool:
        """Whether it is certain that nothing has changed. With inotify, one system call."""
        if self._notices is None:
            return False
        for path, is_folder in self._notices.read():
            if path not in self._touched and (not path or self._include(path, is_folder)):
                self._touched.add(path)
                if path.endswith(COMPANIONS) and (database := database_of(path)) in self.known:
                    self._touched.add(database)
        return not self._touched

    def missing(self) -> set[str]:
        """Those of the paths that `quiet` has heard of which do not exist now."""
        return {path for path in self._touched if not os.path.lexists(os.path.join(self._root, path))}

    def brief(self) -> bool:
        """Whether `changes` has only a few files to look at, so that it needs no thread."""
        if self.quiet():
            return True
        if self._notices is None or len(self._touched) > 32:
            return False
        return not any(
            os.path.isdir(os.path.join(self._root, path)) or self._was_folder(path) for path in self._touched
        )

    def touch(self, path: str = "") -> None:
        """Have `changes` look at this path and all below it."""
        self._touched.add(path)

    def adopt(self, folders: set[str]) -> None:
        """Follow these new folders without a scan. The caller has put all that they hold in `known`."""
        for folder in folders:
            self._watch(folder)
        if self._notices:
            self.quiet()
            self._touched -= folders

    def report_again(self, path: str) -> None:
        """Have `changes` give this file, even if its stamp is the same."""
        self.known[path] = Stamp(0)
        self._touched.add(path)

    def changes(self) -> Changes:
        """What differs from `known`, which is brought up to date. Blocks. Raises if the root is gone."""
        if self._may_use_fsevents and len(self.known) > _WORTH_FSEVENTS:
            from fabric_kernel.common.files.fsevents import FSEvents

            self._may_use_fsevents = False
            self.touch()
            with contextlib.suppress(OSError, AttributeError):
                self._notices = FSEvents(self._root)
        self.quiet()
        with Tree(self._root) as tree:
            touched, self._touched = self._touched, set()
            if "" in touched or self._notices is None:
                found, looked_at = self._scan(""), list(self.known)
            else:
                found, looked_at = self._examine(tree, touched)
            changes: Changes = {
                path: (before, stamp)
                for path, stamp in found.items()
                if (before := self.known.get(path)) != stamp
            }
            for path, (before, stamp) in changes.items():
                self.known[path] = found[path]
                self._count(before, -1)
                self._count(stamp, 1)
            for path in looked_at:
                if path not in found and (before := self.known.pop(path, None)):
                    self._count(before, -1)
                    if _is_gone(tree, path):
                        changes[path] = before, None
        return changes

    def close(self) -> None:
        if self._notices:
            self._notices.close()
            self._notices = None

    def _count(self, stamp: Stamp | None, sign: int) -> None:
        if stamp and not stamp.is_folder:
            self.files += sign
            self.bytes += sign * stamp.size

    def _examine(self, tree: Tree, touched: set[str]) -> tuple[dict[str, Stamp], list[str]]:
        found: dict[str, Stamp] = {}
        folders = set()
        for path in sorted(touched):
            if path in found or is_companion(os.path.join(self._root, path)):
                continue
            if self._was_folder(path):
                folders.add(path)
            try:
                stamp = None if tree.spellings.is_taken(path) else tree.stamp(path)
            except OSError:
                continue
            if stamp and stamp.is_ordinary and self._include(path, stamp.is_folder):
                found[path] = stamp
                if stamp.is_folder and not stamp.hides_content(path):
                    found.update(self._scan(path))
        inside = [path for path in self.known if not folders.isdisjoint(parents(path))] if folders else []
        return found, [*touched, *inside]

    def _was_folder(self, path: str) -> bool:
        return path in self.known and self.known[path].is_folder

    def _scan(self, folder: str) -> dict[str, Stamp]:
        limit = self._limit if self._notices or not self._limit else min(self._limit, _MAX_AT_EVERY_LOOK)
        found = dict(itertools.islice(walk(self._root, self._include, folder, self._watch), limit))
        self.complete = self.complete and len(found) != limit
        return found

    def _watch(self, folder: str) -> None:
        if self._notices:
            try:
                self._notices.watch(folder)
            except OSError:
                self.close()  # Out of watches. Other programs need those that it holds.


def _is_gone(tree: Tree, path: str) -> bool:
    """A path can also drop out of a scan by being ignored or unreadable, and that is no deletion."""
    try:
        return tree.stamp(path) is None or tree.spellings.is_taken(path)
    except OSError:
        return False
