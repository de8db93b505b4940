"""Reads chunks from the store."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Container, Iterable, Sequence

from fabric_kernel.common.chunks.addresses import fingerprint, in_parallel, is_intact
from fabric_kernel.common.chunks.buffers import pieces_for
from fabric_kernel.common.chunks.packs import Location, PackReader, PackWriter, Table, read_table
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
        if (pieces := pieces_for([location for _, location in located], buffer)) is None:
            raise DamagedChunkError

        def fill(number: int) -> None:
            pieces[number][:] = self.read(*located[number])

        with self:
            in_parallel(fill, range(len(pieces)))

    def locate(self, chunks: Iterable[str]) -> list[tuple[str, Location]]:
        chunks = list(chunks)
        locations = self._index.locate(chunks)
        if not all(chunk in locations for chunk in chunks):
            raise DamagedChunkError
        return [(chunk, locations[chunk]) for chunk in chunks]

    def read(self, chunk: str, location: Location) -> bytes:
        """Threads may call it at once."""
        with storing(self._index.folder):
            try:
                data = self._packs.read(location)
            except (FileNotFoundError, PermissionError) as error:
                if isinstance(error, PermissionError) and not is_taken_over(location.pack):
                    raise
                data = b""
        # Any fingerprint is the host's own, of bytes whose address it had checked.
        if is_intact(data, chunk, location.fingerprint):
            if location.fingerprint == UNVERIFIED and not is_taken_over(location.pack):
                self._verified[chunk] = location._replace(fingerprint=fingerprint(data))
            return data
        with self._index.transaction():
            repacked = self._index.locate([chunk]).get(chunk)
            if repacked == location:
                self._index.unplace([chunk])
        if repacked is None or repacked == location:
            raise DamagedChunkError
        return self.read(chunk, repacked)

    def damaged(self, locations: Table, keep: Callable[[str, bytes], None] | None = None) -> set[str]:
        """Read all of these, and return those that are not sound. `keep` is given the others."""

        def is_sound(located: tuple[str, Location]) -> bool:
            try:
                data = self.read(*located)
            except DamagedChunkError:
                return False
            if keep:
                keep(located[0], data)
            return bool(data)

        with self:
            verdicts = in_parallel(is_sound, list(locations.items()))
        return {chunk for chunk, sound in zip(locations, verdicts, strict=True) if not sound}

    def reliable(self, chunks: Iterable[str], own_packs: Container[str] = ()) -> set[str]:
        """Those that a new snapshot may refer to. What another sandbox delivered is verified first.

        If that sandbox could still change it, it is also copied out of its reach.
        """
        locations = self._index.locate(chunks)
        doubtful = {
            c: p for c, p in locations.items() if p.fingerprint == UNVERIFIED and p.pack not in own_packs
        }
        exposed = {c: doubtful.pop(c) for c, p in list(doubtful.items()) if is_taken_over(p.pack)}
        return locations.keys() - self.damaged(doubtful) - self._copy(exposed)

    def path(self, pack: str) -> str:
        return os.path.join(self._index.packs, pack)

    def holds_only(self, pack: str, chunks: Table) -> bool:
        """Whether the file has these chunks, where the index says, and no others."""
        table = read_table(self._index.packs, pack, len(chunks))
        return {c: location[:3] for c, location in table.items()} == {
            c: location[:3] for c, location in chunks.items()
        }

    def __enter__(self) -> ChunkSource:
        return self

    def __exit__(self, *_: object) -> None:
        self._packs.close()
        verified, self._verified = self._verified, {}
        if verified:
            with contextlib.suppress(SnapshotError):  # They will only be hashed again.
                self._index.mark_verified(verified)

    def _copy(self, locations: Table) -> set[str]:
        """Move these to packs of the store's own, and return those that are not sound."""
        writer = PackWriter(self._index.packs, self._index.add_pack, durable=True)
        with storing(self._index.folder), writer:
            return self.damaged(locations, lambda chunk, data: writer.add(chunk, fingerprint(data), data))
