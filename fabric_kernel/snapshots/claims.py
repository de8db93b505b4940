"""Keeps chunks from being collected between their writing and the manifest that refers to them.

Each process lists its claims in a file of its own. It claims a chunk before it looks it up, and a
collector reads the claims while it holds the index, so one of the two always sees the other.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
import time
import zlib
from collections.abc import Iterable
from pathlib import Path

from fabric_kernel.config.home import write_atomically

_AWAIT_MANIFEST = 6 * 3600.0
STALE_AFTER = 24 * 3600.0


class Claims:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._machine = f"{zlib.crc32(socket.gethostname().encode()):x}"
        self._path = folder / f"{self._machine}-{os.getpid()}-{os.urandom(4).hex()}"
        self._lock = threading.Lock()
        self._held: dict[object, set[str]] = {}
        self._waiting: dict[str, float] = {}

    def claim(self, chunks: Iterable[str], holder: object = None) -> None:
        """Without a holder, the claim lasts until a manifest takes it over."""
        with self._lock:
            if holder is None:
                claimed = dict.fromkeys(chunks, time.time())
                self._append([chunk for chunk in claimed if chunk not in self._waiting])
                self._waiting.update(claimed)
            else:
                held = self._held.setdefault(holder, set())
                self._append(new := [chunk for chunk in chunks if chunk not in held])
                held.update(new)

    def finish(self, holder: object, *, keep: bool) -> None:
        with self._lock:
            held = self._held.pop(holder, set())
            if keep:
                self._waiting.update(dict.fromkeys(held, time.time()))
            elif held:
                self._rewrite()

    def drop(self, chunks: Iterable[str]) -> None:
        with self._lock:
            dropped, oldest = set(chunks), time.time() - _AWAIT_MANIFEST
            before = len(self._waiting)
            self._waiting = {c: at for c, at in self._waiting.items() if at > oldest and c not in dropped}
            if len(self._waiting) < before:
                self._rewrite()

    def everyones(self) -> set[str]:
        """What living processes claim. The files of dead ones are removed."""
        with self._lock:
            claimed = set(self._waiting).union(*self._held.values())
        for path in self._folder.glob("[!.]*-*-*"):
            with contextlib.suppress(FileNotFoundError):
                if path == self._path:
                    continue
                if self._is_abandoned(path):
                    path.unlink()
                else:
                    claimed.update(path.read_text("latin-1").split())
        return claimed

    def _is_abandoned(self, path: Path) -> bool:
        import psutil

        machine, pid = path.name.split("-")[:2]
        if machine == self._machine and pid.isdecimal() and not psutil.pid_exists(int(pid)):
            return True
        return time.time() - path.stat().st_mtime > STALE_AFTER

    def _append(self, chunks: list[str]) -> None:
        if chunks:
            with open(self._path, "ab") as file:
                file.write("\n".join(["", *chunks]).encode())

    def _rewrite(self) -> None:
        # If this fails, the longer list stays, which is safe.
        with contextlib.suppress(OSError):
            if claimed := set(self._waiting).union(*self._held.values()):
                write_atomically(self._path, "\n".join(claimed).encode())
            else:
                self._path.unlink()


@functools.cache
def claims_of(folder: Path, pid: int) -> Claims:
    """One for all the `Store` objects of a process; a forked child gets its own."""
    return Claims(folder)
