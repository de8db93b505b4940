"""The snapshot store under `FABRIC_HOME`."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from fabric_kernel.common.chunks.addresses import address
from fabric_kernel.config.home import fabric_home, write_atomically
from fabric_kernel.errors import ConflictError, NotFoundError, SnapshotError, did_you_mean
from fabric_kernel.snapshots import collection, retention
from fabric_kernel.snapshots.failures import is_disk_full, refusal, storing
from fabric_kernel.snapshots.index import (
    UNVERIFIED,
    Index,
    index_of,
    notebook_key,
    notebook_of,
    workspace_key,
)
from fabric_kernel.snapshots.manifest import Manifest, Summary
from fabric_kernel.snapshots.shapes import MAX_NAME, ShapeError, check_name, is_name, require
from fabric_kernel.snapshots.source import ChunkSource
from fabric_kernel.snapshots.writer import ChunkWriter

# Deleting a snapshot writes to the index, so this much is set aside for when the disk is full.
_RESERVE, _RESERVE_BYTES = "reserve", 1 << 20


class Store:
    """Its methods block, and threads and processes may call them at once. Making one touches no file."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or fabric_home() / "snapshots"
        self._remembered: dict[bytes, str] = {}

    def writer(self) -> ChunkWriter:
        collection.drop_torn_writes(self._index)
        return ChunkWriter(self._index, self._remembered)

    def source(self) -> ChunkSource:
        return ChunkSource(self._index)

    def read(self, chunks: Iterable[str]) -> Iterator[bytes]:
        """Each chunk's bytes, verified."""
        with self.source() as source:
            for chunk, location in source.locate(chunks):
                yield source.read(chunk, location)

    def has(self, chunks: Iterable[str]) -> bool:
        """If so, they stay until a manifest refers to them."""
        wanted, index = set(chunks), self._index
        with index.transaction():
            locations = index.locate(wanted)
            if found := len(locations) == len(wanted):
                index.claims.claim(wanted)
        doubtful = [chunk for chunk, location in locations.items() if location.fingerprint == UNVERIFIED]
        return found and (not doubtful or len(self.source().reliable(doubtful)) == len(doubtful))

    def hold(self, chunks: Iterable[str]) -> None:
        """Keep these from collection until a manifest refers to them."""
        with self._index.transaction():
            self._index.claims.claim(chunks)

    def sizes(self, chunks: Iterable[str]) -> dict[str, int]:
        """The size of each of these that the store has."""
        return {chunk: location.size for chunk, location in self._index.locate(chunks).items()}

    def add(self, manifest: Manifest) -> None:
        """Publish a snapshot whose chunks are in the store: wholly, or not at all."""
        check_name(manifest.name)
        index = self._index
        try:
            manifest.bytes_total = manifest.bytes_total or manifest.content_size()
            data, chunks = manifest.encode(), manifest.chunks()
            with index.transaction() as db:
                if db.execute("SELECT 1 FROM snapshots WHERE id = ?", (manifest.id,)).fetchone():
                    raise ConflictError(f"There is already a snapshot with the id {manifest.id}.")
                manifest.check_sizes(self.sizes(chunks))
                index.add_snapshot(manifest, address(data), chunks)
                write_atomically(index.manifest_path(manifest.id), data)
                if manifest.kind == "safety":
                    retention.limit_safety(index, workspace_key(manifest.workspace))
        except ShapeError as error:
            raise SnapshotError(f"Snapshot '{manifest.label}' was not saved: {error}. Try again.") from error
        index.claims.drop(chunks)
        self._set_reserve_aside()
        if manifest.kind == "safety":
            with contextlib.suppress(SnapshotError):  # The snapshot is safe, whatever becomes of this.
                collection.sweep(index)

    def replace(self, manifest: Manifest) -> None:
        """Publish a snapshot whose chunks are in the store, in place of any with its id."""
        self._index.replace_snapshot(manifest)

    def protect_files(self, manifest: Manifest, paths: Iterable[str]) -> None:
        """This safety snapshot has become the only copy of these files, so no limit may evict them."""
        if held := sorted(
            {entry.path for entry in manifest.files or () if entry.kind != "folder"} & set(paths)
        ):
            self._index.replace_snapshot(
                dataclasses.replace(manifest, note=manifest.note | {"irreplaceable": held})
            )

    def find(self, workspace: Path, name_or_id: str, notebook: str = "") -> Manifest:
        """A name means `notebook`'s own snapshot if it has one, else the workspace's newest."""
        with self._index.transaction():
            snapshot, checksum = self._resolve(workspace, name_or_id, notebook)
            try:
                data = self._index.manifest_path(snapshot).read_bytes()
            except FileNotFoundError:
                raise refusal(f"Snapshot '{name_or_id}'", "its manifest is gone") from None
        try:
            manifest = Manifest.decode(data)
            require(address(data) == checksum, "its manifest was changed")
        except ShapeError as error:
            raise refusal(f"Snapshot '{name_or_id}'", error) from error
        return manifest

    def check(self, manifest: Manifest) -> None:
        """Read all of a snapshot, and refuse it by name unless every chunk is there and sound."""
        locations = self._index.locate(manifest.chunks())
        try:
            require(not self.source().damaged(locations), "some of its data does not match its hash")
            manifest.check_sizes({chunk: location.size for chunk, location in locations.items()})
        except ShapeError as error:
            raise refusal(f"Snapshot '{manifest.label}'", error) from error

    def list(self, workspace: Path) -> builtins.list[Summary]:
        """Oldest first, without autosaves."""
        return self._summaries(workspace_key(workspace))

    def autosaves(self, notebook: str) -> builtins.list[Summary]:
        """Newest first."""
        return self._summaries(notebook_key(notebook))[::-1]

    def follow_rename(self, connection: str, notebook: str) -> None:
        """Give `notebook` what its kernel saved under another name. A restart keeps `connection`."""
        query = "SELECT owner FROM snapshots WHERE kind = 'autosave' AND owner != ? AND instr(details, ?)"
        new = notebook_key(notebook)
        with self._index.transaction() as db:
            for (old,) in db.execute(query, (new, f'"connection": {json.dumps(connection)}')).fetchall():
                db.execute("UPDATE snapshots SET owner = ? WHERE owner = ?", (new, old))
                db.execute("UPDATE snapshots SET notebook = ? WHERE notebook = ?", (new, old))

    def usage(self) -> dict[str, int]:
        """The bytes that each kind of snapshot keeps, beyond those that the kinds before it keep."""
        index, counted, usage = self._index, set[str](), {}
        with index.transaction() as db:
            for kind in ("named", "safety", "autosave"):
                snapshots = db.execute("SELECT id FROM snapshots WHERE kind = ?", (kind,)).fetchall()
                new = {chunk for (snapshot,) in snapshots for chunk in index.chunks_of(snapshot)} - counted
                usage[kind] = sum(self.sizes(new).values())
                counted |= new
        return usage

    def forget(self, workspace: Path, name_or_id: str, notebook: str = "") -> None:
        """Delete a snapshot, even a damaged one, and even on a full disk. `collect` frees its space."""
        index = self._index
        snapshot, _ = self._resolve(workspace, name_or_id, notebook)
        index.claims.drop(index.chunks_of(snapshot))
        try:
            index.remove_snapshot(snapshot)
        except SnapshotError as error:
            if not is_disk_full(error):
                raise
            (self.folder / _RESERVE).unlink(missing_ok=True)
            with index.transaction():
                index.remove_snapshot(snapshot)
                collection.remove_unused(index)

    def prune_autosaves(self, notebook: str, kernel_id: str, disk_limit: int) -> None:
        """Keep this kernel's latest autosaves, as told by `note["kernel_id"]`, and the previous one's last.

        The newest stays whatever its size; earlier ones stay while all together fit in `disk_limit` bytes.
        """
        with self._index.transaction():
            retention.limit_autosaves(self._index, self.autosaves(notebook), kernel_id, disk_limit)
            retention.expire(self._index)
        collection.sweep(self._index)

    def collect(self) -> int:
        """Delete what no snapshot needs, and return the bytes freed."""
        try:
            return self._collect()
        except SnapshotError as error:
            if not is_disk_full(error):
                raise
        (self.folder / _RESERVE).unlink(missing_ok=True)
        return self._collect()

    @property
    def _index(self) -> Index:
        return index_of(self.folder, os.getpid())

    def _collect(self) -> int:
        index = self._index
        index.claims.drop([])
        retention.expire(index)
        with storing(self.folder):
            return collection.remove_strays(index) + collection.sweep(index, thorough=True)

    def _set_reserve_aside(self) -> None:
        path = self.folder / _RESERVE
        if not path.exists():
            try:
                path.write_bytes(
                    os.urandom(_RESERVE_BYTES)
                )  # Zeros take no space where files are compressed.
            except OSError:  # The disk is nearly full. The next snapshot tries again.
                path.unlink(missing_ok=True)

    def _summaries(self, owner: bytes) -> builtins.list[Summary]:
        query = (
            "SELECT name, id, created, kind, bytes, details, notebook FROM snapshots"
            " WHERE owner = ? ORDER BY number"
        )
        with self._index.transaction() as db:
            return [
                Summary._make([*row[:5], *json.loads(row[5]), notebook_of(row[6])])
                for row in db.execute(query, (owner,))
            ]

    def _resolve(self, workspace: Path, wanted: str, notebook: str) -> tuple[str, str]:
        query = (
            "SELECT id, checksum FROM snapshots WHERE (owner = ?1 AND name = ?2) OR id = ?2"
            " ORDER BY id != ?2, notebook IS NOT ?3, number DESC"
        )
        with self._index.transaction() as db:
            keys = (workspace_key(workspace), wanted, notebook_key(notebook))
            if is_name(wanted) and (row := db.execute(query, keys).fetchone()):
                return row
        hint = did_you_mean(wanted, [summary.name for summary in self.list(workspace)])
        hint = hint or " `%fabric snapshots` lists those of this workspace."
        raise NotFoundError(f"There is no snapshot '{wanted[:MAX_NAME]}'.{hint}")
