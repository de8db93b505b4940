"""The lines by which a save or a load reports its progress."""

from __future__ import annotations

import time
from collections.abc import Callable

# A line is one of these letters, then a variable's name or a count of bytes.
VARIABLE, BYTES = "v", "b"
_PROGRESS_EVERY = 0.1


class Meter:
    def __init__(self, progress: Callable[[str], None]) -> None:
        self._progress, self._bytes, self._told = progress, 0, time.monotonic()

    def add(self, count: int) -> None:
        self._bytes += count
        if time.monotonic() - self._told > _PROGRESS_EVERY:
            self._progress(f"{BYTES}{self._bytes}")
            self._told = time.monotonic()
