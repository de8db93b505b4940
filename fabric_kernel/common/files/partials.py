"""Keeps what has arrived of large files, so that an interrupted transfer does not begin again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time

SMALLEST = 4 << 20
MAX_AGE = 7 * 24 * 3600.0


class Partials:
    """Each is a second name of a draft, and so outlives even a killed process. For one transfer."""

    def __init__(self, folder: str | None) -> None:
        """Removes those that are old, and all but the longest of each file. Blocks."""
        self._folder = folder
        self._left: dict[str, str] = {}
        with contextlib.suppress(OSError):  # There are none, or another transfer is removing them too.
            for entry in sorted(os.scandir(folder) if folder else (), key=lambda e: -e.stat().st_size):
                key = entry.name.partition("-")[0]
                if key in self._left or time.time() - entry.stat().st_mtime > MAX_AGE:
                    os.unlink(entry.path)
                else:
                    self._left[key] = entry.path

    def new_name(self, path: str, size: int) -> str | None:
        """For a draft of the file at this absolute path, if it is worth keeping."""
        if not self._folder or size < SMALLEST:
            return None
        with contextlib.suppress(OSError):  # Linking the draft then fails too, which is harmless.
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
        return os.path.join(self._folder, f"{_key(path)}-{os.urandom(4).hex()}")

    def of(self, path: str) -> str | None:
        """What an earlier transfer left of it."""
        return self._left.get(_key(path)) if self._left else None

    def remove(self, path: str | None = None) -> None:
        """Remove what is left of this file, or of all."""
        for key in [_key(path)] if path and self._left else list(self._left):
            if partial := self._left.pop(key, None):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(partial)


def _key(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]
