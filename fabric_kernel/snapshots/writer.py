"""Writes chunks to the store."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterable, Sequence
from typing import IO

from fabric_kernel.common.chunks.addresses import (
    CHUNK_SIZE,
    NO_FINGERPRINT,
    Data,
    address,
    cut,
    fingerprint,
    in_parallel,
    is_intact,
)
from fabric_kernel.common.chunks.packs import Location, PackWriter, Table
from fabric_kernel.errors import SnapshotError
from fabric_kernel.snapshots.collection import remove_unused
from fabric_kernel.snapshots.failures import is_disk_full, storing
from fabric_kernel.snapshots.index import UNVERIFIED, Index
from fabric_kernel.snapshots.source import ChunkSource
from fabric_kernel.snapshots.takeover import link_in

_FILE_BLOCK = 32 * CHUNK_SIZE
_MAX_REMEMBERED = 200_000


class ChunkWriter:
    """Use it in a `with` block: chunks can be read once that ends. Threads may share it.

    What it wrote or found is safe from collection until a manifest refers to it.
    """

    def __init__(self, index: Index, remembered: dict[bytes, str]) -> None:
        self.bytes_new = 0
        self.own_packs: set[str] = set()
        """The packs that this writer's supplier has filled. It may rely on them without a check."""
        self._index, self._remembered = index, remembered
        self._packs = PackWriter(index.packs, lambda table: self._register((table, 0)))
        self._written: set[str] = set()
        self._failure: SnapshotError | None = None
        self._found: set[str] = set()
        self._lock = threading.Lock()

    def put(self, data: Data) -> list[str]:
        try:
            pieces = cut(data)
            names = in_parallel(self._name, pieces)
            chunks = [chunk for chunk, _ in names]
            missing = set(self.reserve(chunks))
            for number, (chunk, mark) in enumerate(names):
                if chunk in missing:
                    copy = bytes(pieces[number])
                    if is_intact(copy, chunk, mark):
                        self._write(chunk, mark, copy)
                    else:  # Another thread has changed the buffer since it was hashed.
                        chunks[number] = self.put(copy)[0]
        except SnapshotError as error:
            self._failure = error
            raise
        return chunks

    def put_file(self, file: IO[bytes]) -> list[str]:
        """The rest of a file. An error in reading it stays an `OSError`."""
        chunks = []
        while block := file.read(_FILE_BLOCK):
            # A short read must not shift the boundaries.
            while len(block) % CHUNK_SIZE and (more := file.read(-len(block) % CHUNK_SIZE)):
                block += more
            chunks += self.put(block)
        return chunks

    def reserve(self, chunks: Sequence[str]) -> list[str]:
        """Keep these from collection, and return those that the store lacks."""
        with storing(self._index.folder):
            self._index.claims.claim(chunks, self)
        present = ChunkSource(self._index).reliable(chunks, self.own_packs)
        self._found.update(present)
        return [c for c in dict.fromkeys(chunks) if c not in present and c not in self._written]

    def accept(self, chunk: str, data: Data) -> bool:
        """Write a reserved chunk that came from elsewhere, unless it isn't what its name says."""
        sound = 0 < len(data) <= CHUNK_SIZE and address(data) == chunk
        if sound and chunk not in self._found:
            self._write(chunk, fingerprint(data), data)
        return sound

    def accept_unverified(self, chunk: str, data: Data) -> bool:
        """Like `accept`, but a new chunk's address is checked only when it is read or another needs it."""
        if chunk in self._found or not data:
            return self.accept(chunk, data)
        self._write(chunk, UNVERIFIED, data)
        return True

    def take_over(self, staging: int, tables: Iterable[Table]) -> set[str]:
        """Like `accept_unverified` for the chunks of staged packs, by links. Returns those that it took."""
        with storing(self._index.folder):
            linked = [pack for table in tables if (pack := self._link(staging, table))]
            if linked:
                self._register(*linked)
        taken = {chunk: location.size for table, _ in linked for chunk, location in table.items()}
        self._written.update(taken)
        self.bytes_new += sum(taken.values())
        return set(taken)

    def flush(self) -> None:
        """Make what was written so far readable."""
        with storing(self._index.folder):
            self._packs.seal()

    def __enter__(self) -> ChunkWriter:
        with self._index.transaction():
            return self

    def __exit__(self, _: object, failure: BaseException | None, traceback: object) -> None:
        try:
            self.flush()
        except SnapshotError as error:
            self._failure = self._failure or error
        finally:
            self._index.claims.finish(self, keep=not (failure or self._failure))
        if is_disk_full(failure) or is_disk_full(self._failure):
            with contextlib.suppress(SnapshotError):
                remove_unused(self._index)
        # Even if it was caught, since what was written may be gone by now.
        if self._failure and not failure:
            raise self._failure

    def _link(self, staging: int, table: Table) -> tuple[Table, int] | None:
        """The new chunks' places in the store, and the pack's other bytes. None if those are most of it."""
        new = {
            c: location for c, location in table.items() if c not in self._found and c not in self._written
        }
        size, staged = sum(location.size for location in new.values()), next(iter(table.values())).pack
        if not (size and (pack := link_in(staging, staged, self._index.packs))):
            return None
        length = self._index.pack_length(pack)
        if size <= length <= 2 * size and all(0 < p.size <= length - p.offset for p in new.values()):
            return {c: Location(pack, p.offset, p.size, UNVERIFIED) for c, p in new.items()}, length - size
        os.unlink(os.path.join(self._index.packs, pack))
        return None

    def _register(self, *packs: tuple[Table, int]) -> None:
        names = [next(iter(table.values())).pack for table, _ in packs]
        self.own_packs.update(names)
        unverified = [
            c for table, _ in packs for c, location in table.items() if location.fingerprint == UNVERIFIED
        ]
        try:
            # Another sandbox may have delivered the same addresses meanwhile, with other bytes.
            ChunkSource(self._index).reliable(unverified, self.own_packs)
            with self._index.transaction():
                # One by one, since no helper thread could enter the index now.
                for chunk, location in self._index.locate(unverified).items():
                    if location.fingerprint == UNVERIFIED:
                        ChunkSource(self._index).reliable([chunk], self.own_packs)
                for table, unlisted in packs:
                    self._index.add_pack(table, unlisted)
        except SnapshotError:
            for name in names:
                os.unlink(os.path.join(self._index.packs, name))
            raise

    def _name(self, piece: memoryview) -> tuple[str, bytes]:
        mark = fingerprint(piece)
        chunk = self._remembered.get(mark)
        if chunk is None:
            copy = bytes(piece)
            chunk, mark = address(copy), fingerprint(copy)
            if len(self._remembered) >= _MAX_REMEMBERED:
                self._remembered.clear()
            if mark != NO_FINGERPRINT and len(piece) == CHUNK_SIZE:
                self._remembered[mark] = chunk
        return chunk, mark

    def _write(self, chunk: str, mark: bytes, data: Data) -> None:
        with self._lock, storing(self._index.folder):
            if chunk not in self._written:
                self._packs.add(chunk, mark, data)
                self._written.add(chunk)
                self.bytes_new += len(data)
