"""Keeps a kernel in the project's folder when that has been purged or moved, and made again."""

from __future__ import annotations

import contextlib
import os


class CurrentFolder:
    def __init__(self, workspace: str) -> None:
        self._root = os.path.realpath(workspace)
        self._inode, self._last = _inode_of(self._root), _current()

    def mend(self) -> None:
        """Call it before and after the user's code runs."""
        inode, current = _inode_of(self._root), _current()
        was_inside = f"{self._last}/".startswith(f"{self._root}/")
        is_replaced = inode != self._inode
        if self._last and was_inside and (is_replaced or current is None):
            with contextlib.suppress(OSError):  # The user has deleted it, and stays there as in ipykernel.
                if is_replaced:
                    os.makedirs(self._root, mode=0o700, exist_ok=True)
                    os.makedirs(self._last, exist_ok=True)
                os.chdir(self._last)
                inode, current = _inode_of(self._root), self._last
        self._inode, self._last = inode, current or self._last


def _inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def _current() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None
