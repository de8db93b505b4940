"""How long the snapshots that Fabric takes on its own are kept. Named ones stay until they are forgotten."""

from __future__ import annotations

import time

from fabric_kernel.snapshots.index import Index
from fabric_kernel.snapshots.manifest import Manifest, Summary
from fabric_kernel.snapshots.shapes import ShapeError

MAX_AUTOSAVES = 20
MAX_SAFETY = 50
MAX_SAFETY_BYTES = 10 * 1000**3
DAYS_KEPT = {"autosave": 14, "safety": 30}
# So many stay whatever their size, so that the last cards' ways back work.
_MIN_SAFETY = 3
_DAY = 24 * 3600


def limit_autosaves(index: Index, newest_first: list[Summary], kernel_id: str, disk_limit: int) -> None:
    own = [summary.id for summary in newest_first if summary.note.get("kernel_id") == kernel_id]
    # A restart keeps its connection, which tells the previous kernel from another in the same folder.
    connections = {summary.note.get("connection") for summary in newest_first if summary.id in own}
    earlier = [summary for summary in newest_first if summary.id not in own]
    others = [
        each.id for each in sorted(earlier, key=lambda each: each.note.get("connection") not in connections)
    ]
    # The newest may only point to a machine, which can be lost.
    at_home = [each.id for each in earlier if "kept_as" not in each.note]
    spared = {*others[:1], *(each.id for each in earlier[:1]), *at_home[:1]}
    kept = own[:MAX_AUTOSAVES]
    # Most states are far below the limit, and then their chunks need not be counted.
    if sum(summary.bytes for summary in newest_first if summary.id in kept) > disk_limit:
        kept = kept[: max(1, _how_many_fit(index, kept, disk_limit))]
    for snapshot in own[len(kept) :] + [other for other in others if other not in spared]:
        index.remove_snapshot(snapshot)


def limit_safety(index: Index, owner: bytes) -> None:
    query = "SELECT id, bytes FROM snapshots WHERE kind = 'safety' AND owner = ? ORDER BY number DESC"
    with index.transaction() as db:
        sizes = dict(db.execute(query, (owner,)).fetchall())
        count = MAX_SAFETY
        if sum(sizes.values()) > MAX_SAFETY_BYTES:
            count = max(_MIN_SAFETY, _how_many_fit(index, list(sizes)[:count], MAX_SAFETY_BYTES))
        for snapshot in list(sizes)[count:]:
            _evict(index, snapshot)


def expire(index: Index) -> None:
    query = "SELECT id FROM snapshots WHERE kind = ? AND added < ?"
    with index.transaction() as db:
        for kind, days in DAYS_KEPT.items():
            for (snapshot,) in db.execute(query, (kind, time.time() - days * _DAY)).fetchall():
                _evict(index, snapshot)


def _evict(index: Index, snapshot: str) -> None:
    """Remove a snapshot. If it has the only copy of a person's files, those stay until it is forgotten."""
    try:
        manifest = Manifest.decode(index.manifest_path(snapshot).read_bytes())
    except (FileNotFoundError, ShapeError):
        manifest = Manifest()
    paths = set(manifest.note.get("irreplaceable", ()))
    if files := [entry for entry in manifest.files or () if entry.path in paths]:
        note = {"partial": True, "reason": "files of yours that Fabric replaced"}
        rest = Manifest(snapshot, "", manifest.created, manifest.workspace, files=files, note=note)
        rest.bytes_total = rest.content_size()
        index.replace_snapshot(rest)
    else:
        index.remove_snapshot(snapshot)


def _how_many_fit(index: Index, snapshots: list[str], disk_limit: int) -> int:
    counted: set[str] = set()
    used = 0
    for count, snapshot in enumerate(snapshots):
        new = set(index.chunks_of(snapshot)) - counted
        counted |= new
        used += sum(location.size for location in index.locate(new).values())
        if used > disk_limit:
            return count
    return len(snapshots)
