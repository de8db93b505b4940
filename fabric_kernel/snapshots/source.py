"""Reads chunks from the store."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Container, Iterable, Sequence

from fabric_kernel.agent.chunks.filling import pieces_for
from fabric_kernel.agent.chunks.hashing import fingerprint, in_parallel, is_intact
from fabric_kernel.agent.chunks.packs import PackReader, PackWriter, Place, Table, read_table
from fabric_kernel.errors import SnapshotError
from fabric_kernel.snapshots.failures import DamagedChunkError, storing
from fabric_kernel.snapshots.index import UNVERIFIED, Index
from fabric_kernel.snapshots.takeover import is_taken_over


class ChunkSource:
    """Raises `DamagedChunkError` rather than give wrong bytes. Use `read` in a `with` block.

    A damaged chunk is dropped from the index, so that the next snapshot that has it writes it again.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._packs = PackReader.of(index.packs)
        self._verified: Table = {}

    def read_into(self, chunks: Sequence[str], buffer: memoryview) -> None:
        located = self.locate(chunks)
        if (pieces := pieces_for([place for _, place in located], buffer)) is None:
            raise DamagedChunkError

        def fill(number: int) -> None:
            pieces[number][:] = self.read(*located[number])

        with self:
            in_parallel(fill, range(len(pieces)))

    def locate(self, chunks: Iterable[str]) -> list[tuple[str, Place]]:
        chunks = list(chunks)
        places = self._index.locate(chunks)
        if not all(chunk in places for chunk in chunks):
            raise DamagedChunkError
        return [(chunk, places[chunk]) for chunk in chunks]

    def read(self, chunk: str, place: Place) -> bytes:
        """Threads may call it at once."""
        with storing(self._index.folder):
            try:
                data = self._packs.read(place)
            except (FileNotFoundError, PermissionError) as error:
                if isinstance(error, PermissionError) and not is_taken_over(place.pack):
                    raise
                data = b""
        # Any fingerprint is the host's own, of bytes whose address it had checked.
        if is_intact(data, chunk, place.fingerprint):
            if place.fingerprint == UNVERIFIED and not is_taken_over(place.pack):
                self._verified[chunk] = place._replace(fingerprint=fingerprint(data))
            return data
        with self._index.transaction():
            repacked = self._index.locate([chunk]).get(chunk)
            if repacked == place:
                self._index.unplace([chunk])
        if repacked is None or repacked == place:
            raise DamagedChunkError
        return self.read(chunk, repacked)

    def damaged(self, places: Table, keep: Callable[[str, bytes], None] | None = None) -> set[str]:
        """Read all of these, and return those that are not sound. `keep` is given the others."""

        def is_sound(located: tuple[str, Place]) -> bool:
            try:
                data = self.read(*located)
            except DamagedChunkError:
                return False
            if keep:
                keep(located[0], data)
            return bool(data)

        with self:
            verdicts = in_parallel(is_sound, list(places.items()))
        return {chunk for chunk, sound in zip(places, verdicts, strict=True) if not sound}

    def reliable(self, chunks: Iterable[str], own_packs: Container[str] = ()) -> set[str]:
        """Those that a new snapshot may refer to. What another sandbox delivered is verified first.

        If that sandbox could still change it, it is also copied out of its reach.
        """
        places = self._index.locate(chunks)
        doubtful = {
            c: p for c, p in places.items() if p.fingerprint == UNVERIFIED and p.pack not in own_packs
        }
        exposed = {c: doubtful.pop(c) for c, p in list(doubtful.items()) if is_taken_over(p.pack)}
        return places.keys() - self.damaged(doubtful) - self._copy(exposed)

    def path(self, pack: str) -> str:
        return os.path.join(self._index.packs, pack)

    def holds_only(self, pack: str, chunks: Table) -> bool:
        """Whether the file has these chunks, where the index says, and no others."""
        table = read_table(self._index.packs, pack, len(chunks))
        return {c: place[:3] for c, place in table.items()} == {c: place[:3] for c, place in chunks.items()}

    def __enter__(self) -> ChunkSource:
        return self

    def __exit__(self, *_: object) -> None:
        self._packs.close()
        verified, self._verified = self._verified, {}
        if verified:
            with contextlib.suppress(SnapshotError):  # They will only be hashed again.
                self._index.mark_verified(verified)

    def _copy(self, places: Table) -> set[str]:
        """Move these to packs of the store's own, and return those that are not sound."""
        writer = PackWriter(self._index.packs, self._index.add_pack, durable=True)
        with storing(self._index.folder), writer:
            return self.damaged(places, lambda chunk, data: writer.add(chunk, fingerprint(data), data))
