"""How long the snapshots that Fabric takes on its own are kept. Named ones stay until they are forgotten."""

from __future__ import annotations

import time

from fabric_kernel.snapshots.index import Index
from fabric_kernel.snapshots.manifest import Summary

MAX_AUTOSAVES = 20
MAX_SAFETY = 50
_DAY = 24 * 3600
_LIFETIMES = {"autosave": 14 * _DAY, "safety": 30 * _DAY}


def limit_autosaves(index: Index, newest_first: list[Summary], kernel_id: str, disk_limit: int) -> None:
    own = [summary.id for summary in newest_first if summary.note.get("kernel_id") == kernel_id]
    others = [summary.id for summary in newest_first if summary.id not in own]
    kept = own[:MAX_AUTOSAVES]
    # Most states are far below the limit, and then their chunks need not be counted.
    if sum(summary.bytes for summary in newest_first if summary.id in kept) > disk_limit:
        kept = kept[: max(1, _how_many_fit(index, kept, disk_limit))]
    for snapshot in own[len(kept) :] + others[1:]:
        index.remove_snapshot(snapshot)


def limit_safety(index: Index, owner: bytes) -> None:
    query = "SELECT id FROM snapshots WHERE kind = 'safety' AND owner = ? ORDER BY number DESC"
    with index.transaction() as db:
        for (snapshot,) in db.execute(query, (owner,)).fetchall()[MAX_SAFETY:]:
            index.remove_snapshot(snapshot)


def expire(index: Index) -> None:
    query = "SELECT id FROM snapshots WHERE kind = ? AND added < ?"
    with index.transaction() as db:
        for kind, lifetime in _LIFETIMES.items():
            for (snapshot,) in db.execute(query, (kind, time.time() - lifetime)).fetchall():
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
