"""Which files one notebook's cells were the last to change."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from fabric_kernel.common.files.stamps import Stamp, stamp_of, with_logs
from fabric_kernel.workspace import memory


class Write(NamedTuple):
    stamp: Stamp | None
    """None for a deletion."""
    created: bool
    """The path did not exist before the cells' first write."""


class Authorship:
    def __init__(self, root: Path, notebook: str) -> None:
        self._root, self._topic = root, f"written by {notebook}"
        self._writes: dict[str, Write] = {}
        self._unsaved = False

    def record(self, path: str, before: Stamp | None, after: Stamp | None) -> None:
        earlier = self._writes.get(path)
        self._writes[path] = Write(
            after, earlier.created if earlier and earlier.stamp == before else not before
        )
        self._unsaved = True

    def wrote(self, path: str, stamp: Stamp | None) -> bool:
        return path in self._writes and self._writes[path].stamp == stamp

    def current(self) -> dict[str, Write]:
        """This kernel's writes that nobody has changed since."""
        return self._unchanged(self._writes.copy())

    def inherited(self) -> dict[str, Write]:
        """The writes of the notebook's earlier kernels that nobody has changed since."""
        stored = memory.recall(self._root, self._topic)
        return self._unchanged(
            {
                path: Write(Stamp(*stamp) if stamp else None, created)
                for path, (stamp, created) in stored.items()
            }
        )

    def save(self) -> None:
        if self._unsaved:
            self._unsaved = False
            earlier = {path: write for path, write in self.inherited().items() if write.stamp}
            memory.remember(self._root, self._topic, earlier | self._writes.copy())

    def _unchanged(self, writes: dict[str, Write]) -> dict[str, Write]:
        return {path: write for path, write in writes.items() if look(self._root, path) == write.stamp}


def look(root: Path, path: str) -> Stamp | None:
    """The path's stamp, or None if it is absent or out of reach."""
    with contextlib.suppress(OSError):
        return with_logs(stamp_of(os.lstat(full := f"{root}/{path}")), full)
    return None
