"""Where on this computer lie the pieces that have crossed the link. Nothing is stored a second time.

A place is only a hint: whatever is read from it is checked against the piece's digest.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import threading
from collections import defaultdict

MAX_PIECES = 200_000
"""About 10 GB. An older file's pieces are found by cutting it again."""

Place = tuple[str, int]
"""The name of a file, or of a run of chunks, and an offset in it."""


class Holdings:
    """Threads may share it, and processes its journal. All its methods may block."""

    def __init__(self, journal: str | None = None) -> None:
        """With a `journal`, they outlive this process."""
        self._journal, self._is_read = journal, journal is None
        self._places: dict[int, Place] = {}
        self._unwritten: list[tuple[int, Place]] = []
        self._written = 0
        self._lock = threading.Lock()

    def find(self, digest: bytes) -> Place | None:
        with self._lock:
            self._read()
            return self._places.get(_key(digest))

    def note(self, digest: bytes, place: Place) -> None:
        with self._lock:
            self._read()
            if self._put(key := _key(digest), place) and self._journal:
                self._unwritten.append((key, place))

    def save(self) -> None:
        with self._lock:
            news, self._unwritten = self._unwritten, []
            if not (news and self._journal):
                return
            self._written += len(news)
            if anew := self._written > 2 * MAX_PIECES:
                news, self._written = list(self._places.items()), len(self._places)
            by_name = defaultdict(list)
            for key, (name, offset) in news:
                by_name[name].append((key, offset))
            # On a full disk, these pieces only cross the link again.
            with contextlib.suppress(OSError), open(self._journal, "wb" if anew else "ab", 0) as file:
                file.write(b"\n" + json.dumps(by_name, separators=(",", ":")).encode())

    def _put(self, key: int, place: Place) -> bool:
        is_new = self._places.pop(key, None) != place
        self._places[key] = place
        if len(self._places) > MAX_PIECES:
            self._places = dict(itertools.islice(self._places.items(), MAX_PIECES // 10, None))
        return is_new

    def _read(self) -> None:
        if self._is_read or not self._journal:
            return
        self._is_read = True
        with contextlib.suppress(OSError), open(self._journal, "rb") as file:  # There is none yet.
            for line in file:
                with contextlib.suppress(ValueError):  # Blank, or cut short by a kill.
                    for name, pieces in json.loads(line).items():
                        self._written += len(pieces)
                        for key, offset in pieces:
                            self._put(key, (name, offset))


def _key(digest: bytes) -> int:
    return int.from_bytes(digest[:7], "big")
