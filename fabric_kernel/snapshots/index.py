"""The store's index: where each chunk is, and who refers to it. It can be rebuilt from the files."""

from __future__ import annotations

import functools
import json
import os
import re
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path

from fabric_kernel.common.chunks.addresses import NO_FINGERPRINT, address
from fabric_kernel.common.chunks.packs import SUFFIX, Location, Table, read_table
from fabric_kernel.config.home import write_atomically
from fabric_kernel.errors import SnapshotError
from fabric_kernel.snapshots.claims import claims_of
from fabric_kernel.snapshots.database import Database, for_all
from fabric_kernel.snapshots.manifest import Manifest
from fabric_kernel.snapshots.shapes import ShapeError, is_id
from fabric_kernel.snapshots.takeover import is_taken_over, true_rows

UNVERIFIED = NO_FINGERPRINT
"""Stands for the fingerprint of a chunk whose address the host has not checked yet."""

_VERSION = 2
_SCHEMA = """
CREATE TABLE packs (name TEXT PRIMARY KEY, size INT, dead INT, written REAL, boot REAL) WITHOUT ROWID;
CREATE INDEX packs_by_size ON packs (size);
CREATE INDEX packs_by_boot ON packs (boot);
CREATE INDEX sparse_packs ON packs (size - dead * 2);
CREATE TABLE chunks (
    id TEXT PRIMARY KEY, pack TEXT, offset INT, size INT, fingerprint BLOB, users INT DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX chunks_by_pack ON chunks (pack);
CREATE INDEX unused_chunks ON chunks (users) WHERE users = 0;
CREATE TABLE snapshots (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, name TEXT, created TEXT, kind TEXT, bytes INT,
    details TEXT, owner BLOB, added REAL, checksum TEXT, notebook BLOB
);
CREATE INDEX snapshots_by_name ON snapshots (owner, name);
CREATE INDEX snapshots_by_owner ON snapshots (kind, owner);
CREATE INDEX snapshots_by_age ON snapshots (kind, added);
CREATE TABLE uses (snapshot TEXT PRIMARY KEY, chunks TEXT)
"""


def boot_time() -> float:
    return time.time() - time.monotonic()


def workspace_key(workspace: Path | str) -> bytes:
    return b"workspace " + os.fsencode(os.path.normcase(os.path.realpath(workspace)))


def notebook_key(notebook: str) -> bytes:
    return b"notebook " + notebook.encode(errors="surrogatepass")


def notebook_of(key: bytes | None) -> str:
    return (key or b"").removeprefix(b"notebook ").decode(errors="surrogatepass")


class Index:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.packs = str(folder / "packs")
        self.manifests = folder / "manifests"
        self.claims = claims_of(folder / "claims", os.getpid())
        self.transaction = Database(folder / "index.sqlite", self._prepare).transaction

    def locate(self, chunks: Iterable[str]) -> Table:
        """The locations of those that the store has, in order. A pack that is gone or cut short has none."""
        chunks = list(chunks)
        query = "SELECT id, pack, offset, size, fingerprint FROM chunks WHERE id IN ({}) AND pack IS NOT NULL"
        with self.transaction() as db:
            locations = {row[0]: Location._make(row[1:]) for row in for_all(db, query, chunks)}
            lengths = {
                pack: self.pack_length(pack) for pack in {location.pack for location in locations.values()}
            }
        found = ((chunk, locations[chunk]) for chunk in chunks if chunk in locations)
        return {
            chunk: location
            for chunk, location in found
            if location.offset + location.size <= lengths[location.pack]
        }

    def pack_length(self, pack: str) -> int:
        try:
            return os.stat(os.path.join(self.packs, pack)).st_size
        except FileNotFoundError:
            return 0

    def add_pack(self, table: Table, unlisted: int = 0) -> None:
        """From now on its chunks are read from this pack, but an unverified one never displaces another.

        `unlisted` is how many more bytes the file has.
        """
        pack, size = (
            next(iter(table.values())).pack,
            unlisted + sum(location.size for location in table.values()),
        )
        with self.transaction() as db:
            rivals = self.locate(c for c, location in table.items() if location.fingerprint == UNVERIFIED)
            dead = unlisted + sum(table[chunk].size for chunk in rivals)
            db.execute(
                "REPLACE INTO packs VALUES (?, ?, ?, ?, ?)", (pack, size, dead, time.time(), boot_time())
            )
            self.unplace(table.keys() - rivals.keys())
            db.executemany(
                "INSERT INTO chunks VALUES (?1, ?2, ?3, ?4, ?5, 0) ON CONFLICT (id)"
                " DO UPDATE SET pack = ?2, offset = ?3, size = ?4, fingerprint = ?5",
                [(chunk, *location) for chunk, location in table.items() if chunk not in rivals],
            )

    def mark_verified(self, verified: Table) -> None:
        """Each of these locations was found to hold its chunk, which has the fingerprint given."""
        with self.transaction() as db:
            db.executemany(
                "UPDATE chunks SET fingerprint = ? WHERE id = ? AND pack = ?",
                [(location.fingerprint, chunk, location.pack) for chunk, location in verified.items()],
            )

    def unplace(self, chunks: Iterable[str]) -> None:
        """Count their bytes as dead. Whoever has such a chunk next writes it again."""
        query = "SELECT size, pack, id FROM chunks WHERE id IN ({}) AND pack IS NOT NULL"
        with self.transaction() as db:
            rows = for_all(db, query, list(set(chunks)))
            db.executemany("UPDATE packs SET dead = dead + ? WHERE name = ?", [row[:2] for row in rows])
            for_all(db, "UPDATE chunks SET pack = NULL WHERE id IN ({})", [row[2] for row in rows])

    def add_snapshot(self, manifest: Manifest, checksum: str, chunks: list[str]) -> None:
        autosave = manifest.kind == "autosave"
        owner = notebook_key(manifest.notebook) if autosave else workspace_key(manifest.workspace)
        notebook = notebook_key(manifest.notebook) if manifest.notebook else None
        details = json.dumps([manifest.provider, manifest.note])
        summary = (
            manifest.id,
            manifest.label,
            manifest.created,
            manifest.kind,
            manifest.bytes_total,
            details,
        )
        with self.transaction() as db:
            # Each notebook has its own names. A snapshot that belongs to none takes the name from all.
            db.execute(
                "UPDATE snapshots SET name = id WHERE owner = ?1 AND name = ?2"
                " AND (?3 IS NULL OR notebook IS NULL OR notebook = ?3)",
                (owner, manifest.label, notebook),
            )
            db.execute(
                "INSERT INTO snapshots VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (*summary, owner, time.time(), checksum, notebook),
            )
            db.execute("INSERT INTO uses VALUES (?, ?)", (manifest.id, " ".join(chunks)))
            for_all(db, "UPDATE chunks SET users = users + 1 WHERE id IN ({})", chunks)

    def chunks_of(self, snapshot: str) -> list[str]:
        with self.transaction() as db:
            row = db.execute("SELECT chunks FROM uses WHERE snapshot = ?", (snapshot,)).fetchone()
        return row[0].split() if row else []

    def remove_snapshot(self, snapshot: str) -> None:
        with self.transaction():
            self._remove_rows(snapshot)
            self.manifest_path(snapshot).unlink(missing_ok=True)

    def replace_snapshot(self, manifest: Manifest) -> None:
        """Write a snapshot again under its id, with no chunk that it lacked. It then counts as the newest."""
        data = manifest.encode()
        with self.transaction():
            self._remove_rows(manifest.id)
            self.add_snapshot(manifest, address(data), manifest.chunks())
            write_atomically(self.manifest_path(manifest.id), data)

    def manifest_path(self, snapshot: str) -> Path:
        return self.manifests / f"{snapshot}.json"

    def _remove_rows(self, snapshot: str) -> None:
        with self.transaction() as db:
            for_all(db, "UPDATE chunks SET users = users - 1 WHERE id IN ({})", self.chunks_of(snapshot))
            db.execute("DELETE FROM uses WHERE snapshot = ?", (snapshot,))
            db.execute("DELETE FROM snapshots WHERE id = ?", (snapshot,))

    def _prepare(self, db: sqlite3.Connection) -> None:
        for folder in (self.manifests, Path(self.packs), self.folder / "claims"):
            folder.mkdir(mode=0o700, exist_ok=True)
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if version > _VERSION:
            raise SnapshotError(
                f"A newer Fabric keeps the snapshots in {self.folder}. Upgrade fabric-kernel."
            )
        if not version:
            for statement in _SCHEMA.split(";"):
                db.execute(statement)
            self._rebuild(db)
        elif version == 1:
            db.execute("ALTER TABLE snapshots ADD COLUMN notebook BLOB")
        if version < _VERSION:
            db.execute(f"PRAGMA user_version = {_VERSION}")

    def _rebuild(self, db: sqlite3.Connection) -> None:
        packs = [pack for pack in os.listdir(self.packs) if pack.endswith(SUFFIX)]
        for pack in sorted(packs, key=is_taken_over):
            if table := (true_rows if is_taken_over(pack) else read_table)(self.packs, pack):
                self.add_pack(table)
        paths = [path for path in self.manifests.glob("*.json") if is_id(path.stem)]
        for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns):
            data = path.read_bytes()
            try:
                manifest = Manifest.decode(data)
                manifest.id, chunks = path.stem, manifest.chunks()
            except ShapeError:
                # A later release may read it, so whatever looks like one of its chunks is kept.
                manifest = Manifest(id=path.stem)
                chunks = list(set(re.findall("[0-9a-f]{64}", data.decode("latin-1"))))
            db.executemany("INSERT OR IGNORE INTO chunks (id) VALUES (?)", zip(chunks))
            self.add_snapshot(manifest, address(data), chunks)


@functools.lru_cache(maxsize=4)
def index_of(folder: Path, pid: int) -> Index:
    """Shared within a process, since opening costs more than most uses. A forked child gets its own."""
    return Index(folder)
