"""Writes chunks to the store and reads them back."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import IO

from fabric_kernel.agent.chunks.hashing import (
    CHUNK_SIZE,
    NO_FINGERPRINT,
    Data,
    address,
    byte_view,
    cut,
    fingerprint,
    in_parallel,
    is_intact,
)
from fabric_kernel.agent.chunks.packs import PackReader, PackWriter, Place
from fabric_kernel.snapshots.failures import DamagedChunkError, storing
from fabric_kernel.snapshots.index import Index

_FILE_BLOCK = 32 * CHUNK_SIZE
_MAX_REMEMBERED = 200_000


class ChunkWriter:
    """Use it in a `with` block: chunks can be read once that ends. Threads may share it.

    What it wrote or found is safe from collection until a manifest refers to it.
    """

    def __init__(self, index: Index, remembered: dict[bytes, str]) -> None:
        self.bytes_new = 0
        self._index, self._remembered = index, remembered
        self._packs = PackWriter(index.packs, index.add_pack)
        self._written: set[str] = set()
        self._found: set[str] = set()
        self._lock = threading.Lock()

    def put(self, data: Data) -> list[str]:
        pieces = cut(data)
        names = in_parallel(self._name, pieces)
        missing = set(self.reserve([chunk for chunk, _ in names]))
        for (chunk, mark), piece in zip(names, pieces, strict=True):
            if chunk in missing:
                self._write(chunk, mark, piece)
        return [chunk for chunk, _ in names]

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
        present = self._index.locate(chunks)
        self._found.update(present)
        return [c for c in dict.fromkeys(chunks) if c not in present and c not in self._written]

    def accept(self, chunk: str, data: Data) -> bool:
        """Write a reserved chunk that came from elsewhere, unless it isn't what its name says."""
        sound = 0 < len(data) <= CHUNK_SIZE and address(data) == chunk
        if sound and chunk not in self._found:
            self._write(chunk, fingerprint(data), data)
        return sound

    def flush(self) -> None:
        """Make what was written so far readable."""
        with storing(self._index.folder):
            self._packs.seal()

    def __enter__(self) -> ChunkWriter:
        with self._index.transaction():
            return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        keep = False
        try:
            self.flush()
            keep = failure is None
        finally:
            self._index.claims.finish(self, keep=keep)

    def _name(self, piece: memoryview) -> tuple[str, bytes]:
        mark = fingerprint(piece)
        chunk = self._remembered.get(mark)
        if chunk is None:
            chunk = address(piece)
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


class ChunkSource:
    """Reads chunks, and raises `DamagedChunkError` rather than give wrong bytes. Threads may share it."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def read_into(self, chunks: Sequence[str], buffer: memoryview) -> None:
        view, start, jobs = byte_view(buffer), 0, []
        for chunk, place in self.locate(chunks):
            jobs.append((chunk, place, view[start : start + place.size]))
            start += place.size
        if start != len(view):
            raise DamagedChunkError

        def fill(job: tuple[str, Place, memoryview]) -> None:
            job[2][:] = self.read(packs, job[0], job[1])

        with self.open() as packs:
            in_parallel(fill, jobs)

    def open(self) -> PackReader:
        return PackReader.of(self._index.packs)

    def locate(self, chunks: Iterable[str]) -> list[tuple[str, Place]]:
        chunks = list(chunks)
        places = self._index.locate(chunks)
        if not all(chunk in places for chunk in chunks):
            raise DamagedChunkError
        return [(chunk, places[chunk]) for chunk in chunks]

    def read(self, packs: PackReader, chunk: str, place: Place) -> bytes:
        with storing(self._index.folder):
            try:
                data = packs.read(place)
            except FileNotFoundError:
                data = b""
        # The host took this fingerprint itself, from bytes whose address it had checked.
        if is_intact(data, chunk, place.fingerprint):
            return data
        with self._index.transaction():
            moved = self._index.locate([chunk]).get(chunk)
            if moved == place:
                self._index.unplace([chunk])
        if moved is None or moved == place:
            raise DamagedChunkError
        return self.read(packs, chunk, moved)
