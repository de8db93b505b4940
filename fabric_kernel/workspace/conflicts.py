"""Files that changed on both sides: telling the user, and keeping the number of copies within a limit."""

from __future__ import annotations

import os
import posixpath
import re

from fabric_kernel.common.files.receiver import CONFLICT_MARK
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.errors import SnapshotError
from fabric_kernel.workspace.authorship import look
from fabric_kernel.workspace.notices import name_some, printable
from fabric_kernel.workspace.reports import SyncReport
from fabric_kernel.workspace.workspace import Workspace

MAX_COPIES = 5
_MAX_TOLD = 10
_MARK = re.compile(rf"{re.escape(CONFLICT_MARK)}(-\d+)?")


def tell_of_conflict(workspace: Workspace, report: SyncReport, path: str, aside: str) -> None:
    report.conflicts.append(path)
    if len(report.conflicts) > _MAX_TOLD:
        workspace.notices.once(f"More files changed on both sides. Look for names with `{CONFLICT_MARK}`.")
    elif aside == path:
        workspace.notices.about(
            [path], "", " was deleted on one side and changed on the other, so it is kept."
        )
    else:
        kept = f" changed both here and in the sandbox. The sandbox's version is kept as {printable(aside)}."
        workspace.notices.about([path], "", kept)


async def retire_old_copies(workspace: Workspace, report: SyncReport) -> None:
    """Where a file has got a conflict copy, move all but its newest ones into a safety snapshot."""
    paths = {*report.conflicts, *(_MARK.sub("", path) for path in report.received if CONFLICT_MARK in path)}
    if not (old := [copy for path in paths for copy in _copies(workspace, path)[MAX_COPIES:]]):
        return
    from fabric_kernel.snapshots import Store
    from fabric_kernel.workspace.capture import Archivist

    def retire(tree: Tree) -> tuple[str | None, list[str]]:
        snapshot, saved = archivist.keep_safe(tree, old, "older conflict copies")
        return snapshot, [path for path in saved if tree.stamp(path) == saved[path] and tree.remove(path)]

    try:
        archivist = Archivist(workspace, Store())
        snapshot, retired = await archivist.run(retire)
    except SnapshotError:  # They stay until the store has room, and another conflict comes.
        return
    if retired:
        workspace.reporter.notice(
            f"A file keeps {MAX_COPIES} conflict copies. Snapshot {snapshot} holds {name_some(retired)}."
        )


def _copies(workspace: Workspace, path: str) -> list[str]:
    """Newest first."""
    folder, name = posixpath.split(path)
    stem, suffix = posixpath.splitext(name)
    pattern = re.compile(re.escape(stem) + _MARK.pattern + re.escape(suffix))
    try:
        names = list(filter(pattern.fullmatch, os.listdir(workspace.root / folder)))
    except (FileNotFoundError, NotADirectoryError):
        return []
    stamps = {copy: look(workspace.root, copy) for copy in (posixpath.join(folder, each) for each in names)}
    times = {copy: stamp.changed for copy, stamp in stamps.items() if stamp and stamp.is_file}
    return sorted(times, key=times.__getitem__, reverse=True)
