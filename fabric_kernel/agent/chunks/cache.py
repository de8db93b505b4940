"""A remote machine's cache of packs, which outlives its sandboxes.

A sandbox uses a cached pack through a hard link of its own, so sandboxes share the cache without a
lock, and evicting a pack takes nothing from any of them.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterable

from fabric_kernel.agent.chunks.shelf import Shelf
from fabric_kernel.common.chunks.addresses import in_parallel, is_intact
from fabric_kernel.common.chunks.packs import PackReader, Table

MAX_BYTES = 8 << 30
MAX_PACKS = 512
MAX_AGE = 7 * 24 * 3600.0


class Cache:
    """The cache only saves time, so a disk error here is ignored and the chunks cross the link again."""

    def __init__(self, parent: str) -> None:
        self._shelf = Shelf(parent)

    def lend(self, chunks: Iterable[str], to: Shelf) -> None:
        """Give a sandbox the sound packs that hold any of these."""
        with contextlib.suppress(OSError):
            self._shelf.refresh()
        for pack in self._shelf.packs_with(chunks):
            with contextlib.suppress(OSError):
                if self._is_sound(pack):
                    os.link(self._shelf.path(pack), to.path(pack))
                else:
                    self._shelf.remove(pack)

    def read(self, chunk: str) -> bytes:
        """As `Shelf.read`, of the packs that `lend` last saw."""
        return self._shelf.read(chunk)

    def adopt(self, source: Shelf, table: Table) -> None:
        """Take a pack as soon as it has arrived, so that an interrupted transfer need not repeat it."""
        with contextlib.suppress(OSError):
            os.makedirs(self._shelf.folder, mode=0o700, exist_ok=True)
            pack = next(iter(table.values())).pack
            os.link(source.path(pack), self._shelf.path(pack))

    def keep(self, chunks: Iterable[str], source: Shelf) -> None:
        """Take a sandbox's packs that hold any of these, and evict those that were used longest ago."""
        with contextlib.suppress(OSError):
            os.makedirs(self._shelf.folder, mode=0o700, exist_ok=True)
            for pack in source.packs_with(chunks):
                os.utime(source.path(pack))
                with contextlib.suppress(FileExistsError):
                    os.link(source.path(pack), self._shelf.path(pack))
        with contextlib.suppress(OSError):
            self._evict()

    def _is_sound(self, pack: str) -> bool:
        rows = list(self._shelf.tables[pack].items())
        with PackReader.of(self._shelf.folder) as reader:
            return all(
                in_parallel(lambda row: is_intact(reader.read(row[1]), row[0], row[1].fingerprint), rows)
            )

    def _evict(self) -> None:
        packs = sorted(os.scandir(self._shelf.folder), key=lambda entry: -entry.stat().st_mtime)
        usable = shutil.disk_usage(self._shelf.folder).free + sum(entry.stat().st_size for entry in packs)
        room = min(MAX_BYTES, usable // 4)
        for count, entry in enumerate(packs):
            room -= entry.stat().st_size
            if room < 0 or count >= MAX_PACKS or time.time() - entry.stat().st_mtime > MAX_AGE:
                self._shelf.remove(entry.name)
