"""Pack files: chunks back to back, then their table, then a trailer. A sealed pack never changes."""

from __future__ import annotations

import contextlib
import io
import math
import os
import struct
import threading
from collections.abc import Callable
from typing import NamedTuple

from fabric_kernel.common.chunks.addresses import CHUNK_SIZE, Data

FOLDER = "chunks"
SUFFIX = ".pack"
DRAFT_SUFFIX = ".draft"
PACK_SIZE = 64 << 20
SMALL_PACK = 1 << 20
MAX_SMALL_PACKS = 64

_MAGIC = b"FABPACK1"
_ROW = struct.Struct("!32s16sI")
_TRAILER = struct.Struct("!I8s")
_BINARY = getattr(os, "O_BINARY", 0)


class Location(NamedTuple):
    pack: str
    offset: int
    size: int
    fingerprint: bytes


Table = dict[str, Location]


def read_table(folder: str, pack: str, max_rows: float = math.inf) -> Table:
    """The chunks in a pack; none if it is cut short or gone."""
    try:
        with open(os.path.join(folder, pack), "rb") as file:
            end = file.seek(-_TRAILER.size, os.SEEK_END)
            count, magic = _TRAILER.unpack(file.read())
            if magic != _MAGIC or count * _ROW.size > end or count > max_rows:
                return {}
            end = file.seek(end - count * _ROW.size)
            rows = file.read(count * _ROW.size)
    except OSError:
        return {}
    table, offset = {}, 0
    for digest, fingerprint, size in _ROW.iter_unpack(rows):
        if size > CHUNK_SIZE:
            return {}
        table[digest.hex()] = Location(pack, offset, size, fingerprint)
        offset += size
    return table if offset == end else {}


class PackWriter:
    """Writes chunks to as many packs as they need. Threads may share it.

    After an error or an interrupt at any point, `seal` still keeps the chunks that were written whole.
    """

    def __init__(
        self, folder: str | int, on_sealed: Callable[[Table], None] | None = None, *, durable: bool = False
    ) -> None:
        """`folder` is a path or an open descriptor. With `durable`, a sealed pack is on the disk."""
        self._prefix = "" if isinstance(folder, int) else folder + os.sep
        self._descriptor = folder if isinstance(folder, int) else None
        self._on_sealed, self._durable = on_sealed, durable
        self._lock = threading.RLock()
        self._draft: tuple[str, io.FileIO, Table] | None = None

    def add(self, chunk: str, fingerprint: bytes, data: Data) -> None:
        with self._lock:
            pack, file, table = self._draft or self._begin()
            if chunk not in table:
                offset = _end_of(table)
                _write_at(file, offset, data)
                table[chunk] = Location(pack, offset, len(data), fingerprint)
                if offset + len(data) >= PACK_SIZE:
                    self.seal()

    def seal(self) -> None:
        with self._lock:
            if not self._draft:
                return
            pack, file, table = self._draft
            draft, folder = self._prefix + pack + DRAFT_SUFFIX, self._descriptor
            try:
                self._draft = None
                with file:
                    rows = [_ROW.pack(bytes.fromhex(c), p.fingerprint, p.size) for c, p in table.items()]
                    _write_at(file, _end_of(table), b"".join([*rows, _TRAILER.pack(len(rows), _MAGIC)]))
                    file.truncate()
                    if self._durable:
                        os.fsync(file.fileno())
                if table:
                    os.rename(draft, self._prefix + pack, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)
            if table and self._on_sealed:
                self._on_sealed(table)

    def __enter__(self) -> PackWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.seal()

    def _begin(self) -> tuple[str, io.FileIO, Table]:
        pack = os.urandom(12).hex() + SUFFIX
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY
        descriptor = os.open(self._prefix + pack + DRAFT_SUFFIX, flags, 0o644, dir_fd=self._descriptor)
        self._draft = (pack, io.FileIO(descriptor, "w"), {})
        return self._draft


class PackReader:
    """Reads chunks, keeping each thread's last pack open until `close`."""

    def __init__(self, open_pack: Callable[[str], io.FileIO]) -> None:
        self._open_pack = open_pack
        self._open: dict[int, tuple[str, io.FileIO]] = {}

    @classmethod
    def of(cls, folder: str) -> PackReader:
        return cls(lambda pack: io.FileIO(os.path.join(folder, pack)))

    def read(self, location: Location) -> bytes:
        """The bytes at a location, unchecked."""
        return self._seek(location).read(location.size)

    def read_into(self, location: Location, buffer: memoryview) -> None:
        self._seek(location).readinto(buffer)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()

    def __enter__(self) -> PackReader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _seek(self, location: Location) -> io.FileIO:
        thread = threading.get_ident()
        pack, file = self._open.get(thread, ("", None))
        if file is None or pack != location.pack:
            if file:
                del self._open[thread]
                file.close()
            file = self._open_pack(location.pack)
            self._open[thread] = (location.pack, file)
        file.seek(location.offset)
        return file


def _end_of(table: Table) -> int:
    last = next(reversed(table.values()), None)
    return last.offset + last.size if last else 0


def _write_at(file: io.FileIO, offset: int, data: Data) -> None:
    file.seek(offset)
    view = memoryview(data)
    while view:
        view = view[file.write(view) :]
