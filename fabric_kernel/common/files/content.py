"""The content of one file, as it is sent, saved and compared."""

from __future__ import annotations

import contextlib
import hashlib
import os
from typing import BinaryIO

from fabric_kernel.common.files import databases
from fabric_kernel.common.files.databases import read_at
from fabric_kernel.common.files.stamps import stamp_of
from fabric_kernel.common.files.tree import Tree

PIECE = 1 << 20


class Content:
    """A regular file's bytes; for a SQLite database, those of its last commit. Use it in a `with` block."""

    def __init__(self, tree: Tree, path: str) -> None:
        self.file, self.stamp = tree.open(path)
        self.size = self.stamp.size
        self.is_database = False
        self._position = 0
        self._log: BinaryIO | None = None
        self._log_header = b""
        self._overlay: databases.Overlay | None = None
        try:
            self._at_open = stamp_of(os.fstat(self.file.fileno()))
            if self.stamp.may_be_database and read_at(self.file, 0, len(databases.MAGIC)) == databases.MAGIC:
                self.is_database, self.size = True, self._at_open.size
                self._find_overlay(tree, path)
        except OSError:
            self.__exit__()
            raise

    def __enter__(self) -> Content:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()
        if self._log:
            self._log.close()

    def read(self, count: int = PIECE) -> bytes:
        """The next bytes, up to `size`. They end early if the file has shrunk."""
        start = self._position
        count = min(count, self.size - start)
        data = read_at(self.file, start, count)
        if self._overlay and self._log:
            page_size, _, offsets = self._overlay
            merged = bytearray(data.ljust(count, b"\0"))
            for page_start in range(start - start % page_size, start + count, page_size):
                if (offset := offsets.get(page_start // page_size + 1)) is not None:
                    first, end = max(page_start, start), min(page_start + page_size, start + count)
                    page = read_at(self._log, offset + first - page_start, end - first)
                    merged[first - start : first - start + len(page)] = page
            data = bytes(merged)
        self._position += len(data)
        return data

    def is_steady(self) -> bool:
        """Whether all that was read so far is of one version. Later commits to a log don't disturb that."""
        if self._log and read_at(self._log, 0, len(self._log_header)) != self._log_header:
            return False
        return stamp_of(os.fstat(self.file.fileno())) == (self._at_open if self.is_database else self.stamp)

    def digest(self) -> str:
        hashed = hashlib.sha256()
        while data := self.read():
            hashed.update(data)
        return hashed.hexdigest()

    def _find_overlay(self, tree: Tree, path: str) -> None:
        readers = {databases.WAL: databases.committed_in_wal, databases.JOURNAL: databases.saved_in_journal}
        for suffix, find in readers.items():
            with contextlib.suppress(FileNotFoundError):
                self._log = log = tree.open(path + suffix, settle=False)[0]
                self._log_header = read_at(log, 0, databases.WAL_HEADER.size)
                overlay = find(log)
                # A forged page count must not make a small file read as a vast one.
                most = self.size + os.fstat(log.fileno()).st_size
                if overlay and (size := overlay.page_size * overlay.page_count) <= most:
                    self._overlay, self.size = overlay, size
                    return
                self._log = None
                log.close()
