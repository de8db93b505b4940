"""Applies the host's edits and renames to the project's folder on this machine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from fabric_kernel.common.files.content import Content
from fabric_kernel.common.files.databases import DUCKDB_LOG
from fabric_kernel.common.files.draft import Draft
from fabric_kernel.common.files.receiver import IN_USE, Item, Outcome, Receiver
from fabric_kernel.common.files.stamps import Stamp, parse_stamp
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.common.requests.files import FOUND_THERE


class HostEdits(Receiver):
    """The host's version takes the name. A version that the host has not seen moves aside."""

    def __init__(self, tree: Tree, found_until: int) -> None:
        super().__init__(tree)
        self._found_until = found_until

    def place(self, item: Item, draft: Draft | None) -> Outcome:
        present = self.tree.stamp(item.path)
        if present is None:
            return self.overwrite(item, draft, None)
        if present == item.expected and (item.stamp is None or not present.is_folder):
            # A log that stayed behind would be replayed into the wrong database.
            if item.forced or item.stamp is None or not self.tree.stamp(item.path + DUCKDB_LOG):
                return self.overwrite(item, draft, present)
        elif item.stamp is None:
            return Outcome(item.path, conflict=item.path)
        was_found = bool(self._found_until) and not item.expected and present.changed <= self._found_until
        if self.is_same(item, draft, present):
            new_mode = present.is_folder and item.stamp != item.expected and not was_found
            return super().place(item, None) if new_mode else Outcome(item.path, present)
        if was_found:
            return Outcome(item.path, problem=FOUND_THERE)
        if present.is_folder and self.tree.remove(item.path):
            return super().place(item, draft)
        if not item.forced and self.tree.is_being_written(item.path):
            return Outcome(item.path, problem=IN_USE)
        aside = self.conflict_name(item.path)
        self.tree.move(item.path, aside)
        if self.tree.stamp(item.path + DUCKDB_LOG):
            self.tree.move(item.path + DUCKDB_LOG, aside + DUCKDB_LOG)
        return super().place(item, draft)._replace(conflict=aside)


def rename_files(tree: Tree, renames: Iterable[tuple[str, str, str]]) -> dict[str, Stamp | None]:
    """Rename each file that has the given digest. Returns the stamps of the old and new paths. Blocks."""
    stamps: dict[str, Stamp | None] = {}
    for old, new, digest in renames:
        with contextlib.suppress(OSError):  # The host then sends the file.
            with Content(tree, old) as content:
                is_same = content.digest() == digest
            if is_same and tree.stamp(new) is None and not tree.is_being_written(old):
                tree.move(old, new)
                stamps[old], stamps[new] = None, tree.stamp(new)
    return stamps


def remove_unchanged(tree: Tree, sent: dict[str, Any]) -> None:
    """Remove those of these paths that are as the host sent them."""
    for path in sorted(sent, reverse=True):
        if tree.stamp(path) == parse_stamp(sent[path]):
            tree.remove(path)
