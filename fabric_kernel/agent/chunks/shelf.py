"""The packs in one folder of a sandbox, and which chunks they hold."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from collections.abc import Iterable

from fabric_kernel.common.chunks.addresses import NO_FINGERPRINT
from fabric_kernel.common.chunks.packs import (
    DRAFT_SUFFIX,
    FOLDER,
    MAX_SMALL_PACKS,
    SMALL_PACK,
    SUFFIX,
    PackReader,
    PackWriter,
    Table,
    read_table,
)
from fabric_kernel.common.layout import Layout

_ABANDONED_DRAFT = 60.0


class Shelf:
    """The agent and the kernel each have their own, and `refresh` it to see what the other wrote."""

    def __init__(self, parent: str, overflow: str | None = None) -> None:
        self.folder = os.path.join(parent, FOLDER)
        self.overflow = overflow
        """A folder for packs while the disk is full. Those go by their absolute paths."""
        self.locations: Table = {}
        self.by_fingerprint: dict[bytes, str] = {}
        self.tables: dict[str, Table] = {}

    @classmethod
    def of(cls, layout: Layout) -> Shelf:
        """A sandbox's own. The temporary folder with its sockets is often on another disk than its home."""
        return cls(layout.private, None if layout.local else layout.sockets)

    def refresh(self) -> None:
        # An interrupt may come anywhere, so a pack enters or leaves `tables` last.
        os.makedirs(self.folder, exist_ok=True)
        packs = {name for name in os.listdir(self.folder) if name.endswith(SUFFIX)}
        if self.overflow:
            packs.update(glob.glob(os.path.join(glob.escape(self.overflow), f"*{SUFFIX}")))
        kept = {pack: table for pack, table in self.tables.items() if pack in packs}
        if len(kept) < len(self.tables):
            locations = {chunk: location for table in kept.values() for chunk, location in table.items()}
            self.by_fingerprint = {mark: c for mark, c in self.by_fingerprint.items() if c in locations}
            self.locations = locations
            self.tables = kept
        for pack in packs - kept.keys():
            self._learn(table := self._read_table(pack))
            self.tables[pack] = table

    def path(self, pack: str) -> str:
        return os.path.join(self.folder, pack)

    def read(self, chunk: str) -> bytes:
        """Unchecked, and b"" if it is not here."""
        if location := self.locations.get(chunk):
            with contextlib.suppress(FileNotFoundError), PackReader.of(self.folder) as reader:
                return reader.read(location)
        return b""

    def packs_with(self, chunks: Iterable[str]) -> set[str]:
        return {self.locations[chunk].pack for chunk in chunks if chunk in self.locations}

    def remove(self, pack: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path(pack))

    def collect(self, pinned: set[str], spare: int) -> None:
        """Remove what is not pinned, except the newest `spare` bytes. Nothing else may use the folder."""
        self.refresh()
        for pack in filter(os.path.isabs, self.tables):
            if not self._live(pack, pinned):
                self.remove(pack)
        sparse, small = [], []
        for entry in sorted(os.scandir(self.folder), key=lambda entry: -entry.stat().st_mtime):
            status, table = entry.stat(), self.tables.get(entry.name)
            if table is None:
                if entry.name.endswith(DRAFT_SUFFIX) and time.time() - status.st_mtime > _ABANDONED_DRAFT:
                    self.remove(entry.name)
                continue
            live = sum(location.size for location in self._live(entry.name, pinned).values())
            if live * 2 < status.st_size <= spare and status.st_size >= SMALL_PACK:
                spare -= status.st_size
            elif not live:
                self.remove(entry.name)
            elif status.st_size < SMALL_PACK:
                small.append(entry.name)
            elif live * 2 < status.st_size:
                sparse.append(entry.name)
        self._repack(sparse + (small if len(small) > MAX_SMALL_PACKS else []), pinned)

    def _read_table(self, pack: str) -> Table:
        table = read_table(self.folder, pack)
        if os.path.islink(self.path(pack)):
            # The host has lent it, and the sandbox that wrote it may have forged its fingerprints.
            return {chunk: location._replace(fingerprint=NO_FINGERPRINT) for chunk, location in table.items()}
        return table

    def _learn(self, table: Table) -> None:
        self.locations.update(table)
        self.by_fingerprint.update({location.fingerprint: chunk for chunk, location in table.items()})
        self.by_fingerprint.pop(NO_FINGERPRINT, None)

    def _live(self, pack: str, pinned: set[str]) -> Table:
        return {
            c: location
            for c, location in self.tables[pack].items()
            if c in pinned and self.locations[c] is location
        }

    def _repack(self, packs: list[str], pinned: set[str]) -> None:
        with PackReader.of(self.folder) as reader, PackWriter(self.folder) as writer:
            for pack in packs:
                for chunk, location in self._live(pack, pinned).items():
                    writer.add(chunk, location.fingerprint, reader.read(location))
        for pack in packs:
            self.remove(pack)
