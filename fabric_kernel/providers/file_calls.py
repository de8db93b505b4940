"""An optional part of the provider contract: a service's own calls for whole files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable

from fabric_kernel.providers.contract import Machine


class FileCalls(ABC):
    """Mix this into a provider whose process streams are slow, text only, or kept in a log.

    The link then moves its bulk data as temporary files, and encrypts what is left on stdout.
    """

    failed_downloads = 0
    """How many `read_file` calls in a row have failed. The link counts them, to know when to do without."""

    @abstractmethod
    async def write_file(self, machine: Machine, path: str, data: bytes) -> None:
        """Write a file at an absolute path, in a folder that exists. Don't retry."""

    @abstractmethod
    async def read_file(self, machine: Machine, path: str, limit: int) -> bytes:
        """Read a file, but stop soon after `limit` bytes: a sandbox may offer an endless one. Don't retry."""


async def read_up_to(pieces: AsyncIterable[bytes], limit: int) -> bytes:
    """Stops at the first piece that passes `limit`."""
    data = bytearray()
    async for piece in pieces:
        data += piece
        if len(data) > limit:
            break
    return bytes(data)
