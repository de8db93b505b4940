"""An uploaded file joins the host's folder from its original, so that it never crosses the link twice."""

from __future__ import annotations

import contextlib
import os
import threading

from fabric_kernel.common.files.draft import Draft
from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.workspace.reports import Original


def copy_originals(root: str, originals: dict[str, Original], stopped: threading.Event) -> dict[str, Stamp]:
    """Blocks. A path that is taken, or whose original has changed, is left for the sandbox to supply."""
    stamps = {}
    with Tree(root) as tree:
        for path, original in originals.items():
            with contextlib.suppress(OSError):  # The sandbox's copy comes home instead.
                if not stopped.is_set() and (stamp := _copy(original, tree, path, stopped)):
                    stamps[path] = stamp
    return stamps


def _copy(original: Original, tree: Tree, path: str, stopped: threading.Event) -> Stamp | None:
    folder, name = os.path.split(original.path)
    with Tree(folder) as source, source.open(name)[0] as file:
        if tree.stamp(path) or source.stamp(name) != original.stamp:
            return None
        draft = Draft(tree, path, original.stamp)
        try:
            while not stopped.is_set() and (data := file.read(1 << 20)):
                draft.write(data)
            sound = not stopped.is_set() and source.stamp(name) == original.stamp and not tree.stamp(path)
            return draft.commit(path) if sound else None
        finally:
            draft.discard()
