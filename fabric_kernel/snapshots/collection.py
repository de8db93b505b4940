"""Frees the space of chunks that nothing refers to, and of torn writes."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable

from fabric_kernel.common.chunks.addresses import fingerprint
from fabric_kernel.common.chunks.packs import MAX_SMALL_PACKS, SMALL_PACK, PackWriter, Table
from fabric_kernel.errors import SnapshotError
from fabric_kernel.snapshots.claims import STALE_AFTER
from fabric_kernel.snapshots.failures import DamagedChunkError, is_disk_full, storing
from fabric_kernel.snapshots.index import Index, boot_time
from fabric_kernel.snapshots.source import ChunkSource

# Systems write their cache to disk well within this time.
_WRITE_BACK = 120.0
_CLOCK_DRIFT = 10.0
_SPARSE_PACKS = "packs WHERE size - dead * 2 < 0"


def sweep(index: Index, *, thorough: bool = False) -> int:
    """Its cost follows the garbage, not the store. Unless `thorough`, small packs wait to be merged."""
    freed = remove_unused(index)
    with index.transaction() as db:
        sparse = db.execute(f"SELECT name, size FROM {_SPARSE_PACKS}").fetchall()
        small = db.execute("SELECT name FROM packs WHERE size < ?", (SMALL_PACK,)).fetchall()
    packs = {name for name, size in sparse if thorough or size >= SMALL_PACK}
    if len(small) > MAX_SMALL_PACKS:
        packs.update(name for (name,) in small)
    if packs:
        freed -= _repack(index, packs)
        freed += _remove_empty_packs(index)
    return max(0, freed)


def remove_unused(index: Index) -> int:
    """Works on a full disk too: packs are deleted before the index needs room to record it."""
    query = "SELECT id FROM chunks WHERE users = 0"
    with index.transaction() as db:
        if unused := {chunk for (chunk,) in db.execute(query)}:
            unused -= index.claims.everyones()
            index.unplace(unused)
            db.executemany("DELETE FROM chunks WHERE id = ?", zip(unused))
        return _remove_empty_packs(index)


def remove_strays(index: Index) -> int:
    """Remove the files that processes left when they were killed while writing."""
    with index.transaction() as db:
        known = {name for (name,) in db.execute("SELECT name FROM packs")}
    strays = [entry.path for entry in os.scandir(index.packs) if entry.name not in known]
    freed = 0
    for path in (*strays, *map(str, index.manifests.glob(".*.tmp"))):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            if time.time() - status.st_mtime > STALE_AFTER:
                os.unlink(path)
                freed += status.st_size
    return freed


def drop_torn_writes(index: Index) -> None:
    """Snapshots don't wait for the disk, so after a restart the last packs before it are read once."""
    query = "SELECT name, written FROM packs WHERE boot < ?"
    with index.transaction() as db:
        packs = db.execute(query, (boot_time() - _CLOCK_DRIFT,)).fetchall()
    if packs:
        last = max(written for _, written in packs)
        recent = [name for name, written in packs if written > last - _WRITE_BACK]
        ChunkSource(index).damaged(index.locate(_chunks_in(index, recent)))
        with index.transaction() as db:
            db.executemany("UPDATE packs SET boot = NULL WHERE name = ?", [pack[:1] for pack in packs])


def _chunks_in(index: Index, packs: Iterable[str]) -> list[str]:
    query = "SELECT id FROM chunks WHERE pack = ? ORDER BY offset"
    with index.transaction() as db:
        return [chunk for pack in packs for (chunk,) in db.execute(query, (pack,))]


def _remove_empty_packs(index: Index) -> int:
    freed = 0
    with index.transaction() as db:
        for (pack,) in db.execute(f"SELECT name FROM {_SPARSE_PACKS} AND dead >= size").fetchall():
            db.execute("DELETE FROM packs WHERE name = ?", (pack,))
            # Windows keeps a file that is being read. It is then removed later, as a stray.
            with contextlib.suppress(OSError):
                length = index.pack_length(pack)
                os.unlink(os.path.join(index.packs, pack))
                freed += length
    return freed


def _repack(index: Index, packs: set[str]) -> int:
    """Copy what lives in these packs to new ones, as far as the disk allows. Returns the bytes written."""
    lengths = []

    def register(table: Table) -> None:
        index.add_pack(table)
        lengths.append(index.pack_length(next(iter(table.values())).pack))

    try:
        with (
            storing(index.folder),
            ChunkSource(index) as source,
            PackWriter(index.packs, register, durable=True) as writer,
        ):
            with index.transaction():
                chunks = _chunks_in(index, packs)
                locations = index.locate(chunks)
                index.unplace(set(chunks) - set(locations))
            for chunk, location in locations.items():
                with contextlib.suppress(DamagedChunkError):
                    data = source.read(chunk, location)
                    writer.add(chunk, fingerprint(data), data)
    except SnapshotError as error:
        if not is_disk_full(error):
            raise
    return sum(lengths)
