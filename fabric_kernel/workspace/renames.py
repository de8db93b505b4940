"""Finds the host's renamed files, so that the machine renames its own and nothing is sent again."""

from __future__ import annotations

import contextlib
import posixpath
import threading
from collections import defaultdict
from typing import NamedTuple

from fabric_kernel.common.files.content import Content
from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.workspace.feed import Pending
from fabric_kernel.workspace.ledger import Ledger

# A file of fewer bytes is sent as quickly as its digest.
_SMALLEST = 512


class Rename(NamedTuple):
    old: str
    new: str
    digest: str
    stamp: Stamp


def find_renames(tree: Tree, edits: Pending, ledger: Ledger, stopped: threading.Event) -> list[Rename]:
    """Pairs deleted files with new ones of the same mode, size and time. The digest decides. Blocks."""
    deleted: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for path, stamp in edits.items():
        if not stamp and (last := ledger.host(path)) and last.is_file and last.size >= _SMALLEST:
            deleted[last[:3]].append(path)
    added: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for path, stamp in edits.items():
        if stamp and stamp[:3] in deleted and path not in ledger.synced:
            added[stamp[:3]].append(path)
    renames = []
    for likeness, new_paths in added.items():
        # Files from one archive can be alike in all of that. A renamed folder leaves their names in order.
        for old, new in zip(_by_name(deleted[likeness]), _by_name(new_paths), strict=False):
            if stopped.is_set():
                break
            with contextlib.suppress(OSError), Content(tree, new) as content:  # Sending reports the fault.
                renames.append(Rename(old, new, content.digest(), content.stamp))
    return renames


def _by_name(paths: list[str]) -> list[str]:
    return sorted(paths, key=lambda path: (posixpath.basename(path), path))
