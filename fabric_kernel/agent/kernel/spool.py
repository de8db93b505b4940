"""The kernel's messages while they wait for a host: in memory, then on disk, within a bound."""

from __future__ import annotations

import tempfile
from collections import deque
from typing import IO

MEMORY_LIMIT = 8 << 20
DISK_LIMIT = 1 << 30


class Spool:
    """First in, first out."""

    def __init__(self, folder: str) -> None:
        self.size = 0
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._in_memory = 0
        # A message, or its offset and length in the file.
        self._entries: deque[bytes | tuple[int, int]] = deque()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def append(self, message: bytes, *, essential: bool) -> bool:
        """Returns False if there is no room. What is `essential` is kept whatever it takes."""
        if essential or not self._entries or self._in_memory + len(message) <= MEMORY_LIMIT:
            self._entries.append(message)
            self._in_memory += len(message)
        elif not self._write(message):
            return False
        self.size += len(message)
        return True

    def put_back(self, messages: list[bytes]) -> None:
        self._entries.extendleft(reversed(messages))
        size = sum(map(len, messages))
        self._in_memory += size
        self.size += size

    def pop(self) -> bytes:
        entry = self._entries.popleft()
        if isinstance(entry, bytes):
            self._in_memory -= len(entry)
        else:
            assert self._file
            self._file.seek(entry[0])
            entry = self._file.read(entry[1])
        self.size -= len(entry)
        self._release_file()
        return entry

    def discard(self, essential: bytes) -> None:
        if essential in self._entries:
            self._entries.remove(essential)
            self._in_memory -= len(essential)
            self.size -= len(essential)

    def drop_spilled(self) -> int:
        """Forget what is on disk, none of which is essential, and return its size."""
        self._entries = deque(entry for entry in self._entries if isinstance(entry, bytes))
        dropped, self.size = self.size - self._in_memory, self._in_memory
        self._release_file()
        return dropped

    def _release_file(self) -> None:
        if self._file and self.size == self._in_memory:
            self._file.close()
            self._file, self._file_size = None, 0

    def _write(self, message: bytes) -> bool:
        if self._file_size + len(message) > DISK_LIMIT:
            return False
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            self._file.seek(self._file_size)
            if self._file.write(message) != len(message):
                return False
        except OSError:
            return False
        self._entries.append((self._file_size, len(message)))
        self._file_size += len(message)
        return True
