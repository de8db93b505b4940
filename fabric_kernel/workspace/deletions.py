"""Tells a deletion that someone meant from a purge, an unmounted drive or a replaced folder."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from fabric_kernel.common.files.stamps import walk
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.errors import TransferError
from fabric_kernel.workspace.authorship import look
from fabric_kernel.workspace.feed import Feed
from fabric_kernel.workspace.ledger import Ledger
from fabric_kernel.workspace.notices import printable
from fabric_kernel.workspace.workspace import Workspace

# Removing the last of so few files is tidying. With more, the folder counts as emptied.
_FEW = 3


class Absence(NamedTuple):
    """Files that are missing on the host, and that probably nobody deleted."""

    reason: str
    paths: list[str]
    """Empty if the workspace itself is missing."""
    is_mount: bool = False

    def as_error(self, remote_folder: str) -> TransferError:
        other_way = (
            "run `%fabric sync --missing fetch` to bring its files home, or `--missing delete` to delete "
            "them there too"
            if self.paths
            else "take what you need with `%fabric download`, and restart the kernel in its new place"
        )
        return TransferError(
            f"Sync is paused, because {self.reason}. Nothing was deleted in {printable(remote_folder)} on "
            f"the machine. Put the folder back, or {other_way}."
        )


def absence_at_home(workspace: Workspace, ledger: Ledger) -> Absence | None:
    """Blocks. The caller holds the ledger's lock."""
    root = str(workspace.root)

    def missing(folder: str = "") -> list[str]:
        gone = (
            path
            for path in ledger.synced
            if path.startswith(folder) and not os.path.lexists(f"{root}/{path}")
        )
        return [path for path in gone if not workspace.deleted_here(path)]

    if not os.path.isdir(root):
        return Absence(f"{root} has been moved, removed or unmounted", [])
    if (inode := os.stat(root).st_ino) != ledger.facts.get("home"):
        if "home" in ledger.facts and (paths := missing()):
            return Absence(f"{root} has been replaced or unmounted", paths)
        # In a fresh clone a result may be an older one, which must not replace the machine's.
        outputs = (path for path, synced in ledger.synced.items() if synced.is_output)
        differing = [path for path in outputs if look(workspace.root, path) not in (None, ledger.host(path))]
        ledger.update(dict.fromkeys(differing), home=inode)
    for mount in ledger.facts.get("mounts", ()):
        if not os.path.ismount(f"{root}/{mount}"):
            if paths := missing(f"{mount}/"):
                return Absence(f"{root}/{printable(mount)} is no longer mounted", paths, is_mount=True)
            ledger.update({}, mounts=[other for other in ledger.facts["mounts"] if other != mount])
    if len(ledger.synced) > _FEW and all(stamp.is_folder for _, stamp in walk(root, lambda *_: True)):
        paths = missing()
        if sum(not ledger.synced[path].host.is_folder for path in paths) > _FEW:
            return Absence(f"{root} has been emptied", paths)
    return None


def open_home(workspace: Workspace, ledger: Ledger) -> Tree:
    """The host's folder, if it is still the one that `absence_at_home` saw. A drive can go at any time."""
    with contextlib.ExitStack() as unless_same:
        tree = unless_same.enter_context(Tree(str(workspace.root)))
        descriptor = tree.locate("any")[1]
        if os.stat(tree.root if descriptor is None else descriptor).st_ino != ledger.facts.get("home"):
            raise TransferError(f"Sync is paused, because {workspace.root} has been replaced or unmounted.")
        unless_same.pop_all()
    return tree


def note_mounts(root: str, ledger: Ledger, folders: list[str]) -> None:
    """Remember which of these folders on the host are mount points."""
    known = ledger.facts.get("mounts", [])
    if new := [folder for folder in folders if folder not in known and os.path.ismount(f"{root}/{folder}")]:
        ledger.update({}, mounts=known + new)


def lost_on_machine(feed: Feed, ledger: Ledger) -> set[str]:
    """The paths that are gone on the machine, and whose deletion must not be repeated at home."""
    gone = {path for path, stamp in feed.pending.items() if stamp is None and path in ledger.synced}
    if not gone:
        return gone
    files = [path for path in gone if not ledger.synced[path].host.is_folder]
    if sum(not ledger.synced[path].is_output for path in files) > _FEW and _is_emptied(feed, ledger, gone):
        return gone
    # Between cells, a program may clear away earlier output, but nothing of a person's.
    return {
        path
        for path in gone
        if feed.cause(path) == "other"
        or (feed.cause(path) == "program" and not ledger.synced[path].is_output)
    }


def _is_emptied(feed: Feed, ledger: Ledger, gone: set[str]) -> bool:
    return all(path in gone or synced.host.is_folder for path, synced in ledger.synced.items()) and all(
        stamp is None or stamp.is_folder for stamp in feed.pending.values()
    )
