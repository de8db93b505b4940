"""Files that were open for writing when they were sent. A mapped one changes without a new stamp."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from fabric_kernel.common.files.content import Content
from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.common.files.tree import Tree


class SentOpen(NamedTuple):
    stamp: Stamp | None = None
    digest: str = ""
    """Of the bytes that were sent, or empty if the file was held back."""


class Review(NamedTuple):
    closed: list[str]
    changed_silently: list[str]


def review(tree: Tree, files: dict[str, SentOpen], *, read_all: bool) -> Review:
    """Read those that have been closed, which leave `files`, or with `read_all` every one. Blocks."""
    found = Review([], [])
    for path, sent in files.copy().items():
        if not tree.is_being_written(path):
            files.pop(path, None)
            found.closed.append(path)
        elif not read_all:
            continue
        if sent.digest:
            with contextlib.suppress(OSError), Content(tree, path) as content:  # A scan finds what is gone.
                if content.stamp == sent.stamp and content.digest() != sent.digest:
                    found.changed_silently.append(path)
    return found
