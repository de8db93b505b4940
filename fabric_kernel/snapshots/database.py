"""A SQLite file that threads and processes share."""

from __future__ import annotations

import contextlib
import os
import re
import sqlite3
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fabric_kernel.snapshots.failures import is_disk_full, storing

_NETWORK_FILE_SYSTEMS = re.compile(r"nfs|cifs|smb|lustre|gpfs|beegfs|ceph|afs|9p|fuse\.|virtiofs")
_PATIENCE = 120.0
_MAX_PARAMETERS = 900


class Database:
    def __init__(self, path: Path, on_open: Callable[[sqlite3.Connection], None]) -> None:
        """`on_open` runs in each connection's first transaction."""
        self._path, self._on_open = path, on_open
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._is_alone = False

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Shuts out other threads and processes. One inside another is part of it."""
        with self._lock, storing(self._path.parent):
            if self._connection and self._connection.in_transaction:
                yield self._connection
                return
            db = self._connect()
            try:
                db.execute("BEGIN IMMEDIATE")
                yield db
                db.commit()
            finally:
                db.rollback()
                if self._is_alone:
                    self._close()

    def _connect(self) -> sqlite3.Connection:
        with contextlib.suppress(FileNotFoundError):
            if self._connection and os.stat(self._path).st_ino == self._inode:
                return self._connection
        self._close()
        for folder in (self._path.parent.parent, self._path.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            return self._open(alone=False)
        except sqlite3.Error as error:
            if not is_disk_full(error):
                raise
        # Sharing takes a file for shared memory, and making room must be possible without it.
        return self._open(alone=True)

    def _open(self, *, alone: bool) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, timeout=_PATIENCE, isolation_level=None, check_same_thread=False)
        self._connection, self._is_alone = db, alone
        try:
            db.execute(f"PRAGMA locking_mode = {'EXCLUSIVE' if alone else 'NORMAL'}")
            for setting in ("synchronous = NORMAL", "cache_spill = OFF", "journal_size_limit = 1048576"):
                db.execute(f"PRAGMA {setting}")
            if db.execute("PRAGMA journal_mode").fetchone()[0] != "wal" and not _is_on_network(self._path):
                # This fails while another process is in a transaction. The next to open tries again.
                with contextlib.suppress(sqlite3.OperationalError):
                    db.execute("PRAGMA journal_mode = WAL")
            db.execute("BEGIN IMMEDIATE")
            self._on_open(db)
            db.commit()
            self._inode = os.stat(self._path).st_ino
        except BaseException:
            self._close()
            raise
        return db

    def _close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    __del__ = _close


def for_all(db: sqlite3.Connection, statement: str, values: list[str]) -> list[Any]:
    """Run a statement that has `IN ({})` for any number of values, and return its rows."""
    rows = []
    for start in range(0, len(values), _MAX_PARAMETERS):
        some = values[start : start + _MAX_PARAMETERS]
        rows += db.execute(statement.format(",".join("?" * len(some))), some).fetchall()
    return rows


def _is_on_network(path: Path) -> bool:
    """SQLite's write-ahead log needs shared memory, which machines that share a home folder lack."""
    import psutil

    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return bool(nearest and _NETWORK_FILE_SYSTEMS.match(nearest.fstype))
