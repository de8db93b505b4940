"""Puts copies of a sandbox's private packages in the snapshot store, each once."""

from __future__ import annotations

import asyncio
import dataclasses
from pathlib import Path

from fabric_kernel.common.packages.archive import MAX_COPY
from fabric_kernel.common.requests import packages as packages_requests
from fabric_kernel.errors import SandboxError
from fabric_kernel.link import Link
from fabric_kernel.packages.entries import Entry
from fabric_kernel.packages.host import store_copy
from fabric_kernel.snapshots import Store

_MAX_PER_SNAPSHOT = 10 * MAX_COPY


class Copies:
    def __init__(self, link: Link, workspace: Path) -> None:
        self._link, self._workspace = link, workspace
        self._chunks: dict[tuple[str, str], tuple[str, ...]] = {}

    async def attach(self, entries: list[Entry], store: Store) -> list[Entry]:
        """Each entry that can be copied gets its `chunks`, or the reason why it is `uncopied`."""
        known = [chunk for entry in entries for chunk in self._chunks.get((entry.name, entry.digest), ())]
        if known and not await asyncio.to_thread(store.has, known):
            self._chunks.clear()
        attached, room = [], _MAX_PER_SNAPSHOT
        for entry in entries:
            key, problem = (entry.name, entry.digest), ""
            if entry.digest and key not in self._chunks:
                try:
                    data = await self._receive(entry.name, room)
                except SandboxError as error:
                    problem = str(error)[:200]
                else:
                    room -= len(data)
                    self._chunks[key] = await asyncio.to_thread(store_copy, data, store)
            attached.append(dataclasses.replace(entry, chunks=self._chunks.get(key, ()), uncopied=problem))
        return attached

    async def _receive(self, name: str, room: int) -> bytearray:
        data = bytearray()
        with self._link.channel(
            packages_requests.pack, name=name, workspaces=[str(self._workspace)]
        ) as channel:
            async for piece in channel:
                data += piece
                if len(data) > min(room, 2 * MAX_COPY):
                    raise SandboxError("the private packages are too large")
        return data
