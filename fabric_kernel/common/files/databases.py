"""A database and its companion files, as one thing.

A SQLite database travels as one file that holds what has been committed, and its companions never do.
They are read here and not by SQLite, which a forged journal can make delete other files.
The layouts are those of sqlite.org/fileformat.html.
"""

from __future__ import annotations

import os
import struct
from typing import BinaryIO, NamedTuple

WAL, JOURNAL = "-wal", "-journal"
LOGS = (WAL, JOURNAL)
COMPANIONS = (*LOGS, "-shm")
DUCKDB_LOG = ".wal"
"""DuckDB's log can't be merged into its database. It travels, and shares the database's fate."""

MAGIC = b"SQLite format 3\0"
WAL_HEADER = struct.Struct(">4I8s8x")
_FRAME = struct.Struct(">2I8s2I")
_WAL_MAGIC, _JOURNAL_MAGIC = 0x377F0682, bytes.fromhex("d9d505f920a163d7")
_JOURNAL_HEADER = struct.Struct(">8s5I")
_PAGE_SIZES = {1 << bits for bits in range(9, 17)}


class Overlay(NamedTuple):
    """The pages of a database that must be read from its log."""

    page_size: int
    page_count: int
    offsets: dict[int, int]
    """Where each page is in the log. The first page has the number 1."""


def database_of(path: str) -> str:
    """The database that a file of this name would belong to, or `path` itself."""
    return next((path[: -len(end)] for end in (*COMPANIONS, DUCKDB_LOG) if path.endswith(end)), path)


def is_companion(path: str) -> bool:
    """Whether the absolute `path` is the journal, the log or the index of a SQLite database beside it."""
    if not path.endswith(COMPANIONS):
        return False
    start = _start_of(database_of(path))
    # A new database is empty until its first commit.
    return start == MAGIC or (start == b"" and b"\0" in (_start_of(path) or b"\0"))


def _start_of(path: str) -> bytes | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0))
        try:
            return os.read(descriptor, len(MAGIC))
        finally:
            os.close(descriptor)
    except OSError:
        return None


def read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def committed_in_wal(log: BinaryIO) -> Overlay | None:
    """The pages that transactions have committed to a write-ahead log, or None if there are none."""
    header = read_at(log, 0, WAL_HEADER.size)
    if len(header) < WAL_HEADER.size:
        return None
    magic, _, page_size, _, salts = WAL_HEADER.unpack(header)
    if magic & ~1 != _WAL_MAGIC or page_size not in _PAGE_SIZES:
        return None
    step = _FRAME.size + page_size
    frames = []
    for offset in range(WAL_HEADER.size, os.fstat(log.fileno()).st_size - step + 1, step):
        page, page_count, frame_salts, *_ = _FRAME.unpack(
            read_at(log, offset, _FRAME.size).ljust(_FRAME.size)
        )
        if frame_salts != salts:
            break
        frames.append((page, page_count, offset))
    # Only a frame that commits has a page count, and only the last such frame can be half written.
    while frames and not (frames[-1][1] and _is_sound(log, frames[-1][2], page_size, bool(magic & 1))):
        frames.pop()
    if not frames:
        return None
    return Overlay(page_size, frames[-1][1], {page: offset + _FRAME.size for page, _, offset in frames})


def _is_sound(log: BinaryIO, offset: int, page_size: int, big_endian: bool) -> bool:
    """A frame's checksum goes on from that of the frame before it, or of the log's header."""
    earlier = offset - 8 - (page_size if offset > WAL_HEADER.size else 0)
    start, frame = read_at(log, earlier, 8), read_at(log, offset, _FRAME.size + page_size)
    if len(start) + len(frame) < 8 + _FRAME.size + page_size:
        return False
    first, second = struct.unpack(">2I", start)
    for one, other in struct.iter_unpack(">2I" if big_endian else "<2I", frame[:8] + frame[_FRAME.size :]):
        first = (first + one + second) & 0xFFFFFFFF
        second = (second + other + first) & 0xFFFFFFFF
    return (first, second) == _FRAME.unpack_from(frame)[3:]


def saved_in_journal(log: BinaryIO) -> Overlay | None:
    """The pages as they were before an unfinished transaction, or None if it has changed none yet."""
    size, at, found = os.fstat(log.fileno()).st_size, 0, None
    while len(header := read_at(log, at, _JOURNAL_HEADER.size)) == _JOURNAL_HEADER.size:
        magic, records, _, page_count, sector, page_size = _JOURNAL_HEADER.unpack(header)
        if magic != _JOURNAL_MAGIC or page_size not in _PAGE_SIZES or sector < _JOURNAL_HEADER.size:
            break
        found = found or Overlay(page_size, page_count, {})
        at += sector
        for _ in range(min(records, (size - at) // (page_size + 8))):
            found.offsets.setdefault(int.from_bytes(read_at(log, at, 4), "big"), at + 4)
            at += page_size + 8
        at += -at % sector
    return found
