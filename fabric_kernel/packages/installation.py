"""The host's end of one installation in a sandbox."""

from __future__ import annotations

import asyncio
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from fabric_kernel.common.packages import archive
from fabric_kernel.common.packages.distribution import Distribution
from fabric_kernel.common.packages.installer import InstallError
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.packages.entries import Entry, parse_entries
from fabric_kernel.packages.platforms import nonsense
from fabric_kernel.reporter import Reporter

_PIECE = 1 << 20


class Installation:
    """What is fetched or sent waits in the sandbox, unused, until a commit step names it."""

    def __init__(self, channel: Channel, reporter: Reporter, *, local: bool, workspace: str) -> None:
        self._channel, self._reporter = channel, reporter
        self._local, self._workspace = local, workspace

    async def step(self, step: str, **params: Any) -> Any:
        """Raises `InstallError` for a failure after which the installation can go on."""
        await self._channel.send_json({"step": step, **params})
        return await self._answer()

    async def send(self, distributions: Sequence[Distribution]) -> dict[str, Entry]:
        with tempfile.TemporaryFile() as file:
            await asyncio.to_thread(archive.pack, distributions, file, [self._workspace], not self._local)
            size = file.tell()
            file.seek(0)
            return await self.send_archive(iter(lambda: file.read(_PIECE), b""), size)

    async def send_archive(self, pieces: Iterator[bytes], size: int | None = None) -> dict[str, Entry]:
        await self._channel.send_json({"step": "receive"})
        sent = 0
        try:
            while piece := await asyncio.to_thread(next, pieces, b""):
                await self._channel.send(piece)
                sent += len(piece)
                self._reporter.progress("Sending packages", sent, size)
        except Exception:
            await self._channel.send(b"")
            await self._channel.receive()
            raise
        await self._channel.send(b"")
        return parse_entries(await self._answer())

    async def _answer(self) -> Any:
        match await self._channel.receive_json():
            case {"value": value}:
                return value
            case {"failure": str() as failure}:
                raise InstallError(failure[-4000:])
        raise nonsense()
