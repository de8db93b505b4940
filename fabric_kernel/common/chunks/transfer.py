"""Chunks on the link: in batches, compressed while that is faster than sending them as they are."""

from __future__ import annotations

import asyncio
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fabric_kernel.common.chunks.addresses import CHUNK_SIZE, Data, Result, fingerprint
from fabric_kernel.common.chunks.packs import Location
from fabric_kernel.common.wire.channel import WINDOW, Channel
from fabric_kernel.common.wire.frames import ProtocolError

Located = tuple[str, Location]

_HEADER = struct.Struct("!32s16s?I")
_BATCH = 2 << 20
_SAMPLE = 4096
_MIN_SAVING = 0.1
_COMPRESSED_PER_SECOND = 50e6


async def off_loop(work: Callable[..., Result], *arguments: Any) -> Result:
    """Run in a thread. A cancel waits for it, so that nothing it uses is closed under it."""
    running = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.wait([running])
        running.exception()
        raise


def batches(chunks: Sequence[Located], size: int) -> Iterator[list[Located]]:
    batch, filled = [], 0
    for located in chunks:
        batch.append(located)
        filled += located[1].size + _HEADER.size
        if filled >= size:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch


def size_of(chunks: Sequence[Located]) -> int:
    return sum(location.size for _, location in chunks)


async def send_chunks(
    channel: Channel,
    chunks: Sequence[Located],
    read: Callable[[str, Location], bytes],
    on_sent: Callable[[int], None] = lambda size: None,
) -> None:
    sent, waited = 0, 0.0
    for batch in batches(chunks, _BATCH):
        # The first window is taken at once by any link, so it tells nothing about this one's speed.
        speed = 0.0 if sent < WINDOW else (sent - WINDOW) / max(waited, 1e-6)
        message = await off_loop(_encode, batch, read, max(_MIN_SAVING, speed / _COMPRESSED_PER_SECOND))
        began = time.monotonic()
        await channel.send(message)
        sent, waited = sent + len(message), waited + time.monotonic() - began
        on_sent(size_of(batch))


def decode(message: bytes) -> Iterator[tuple[str, bytes, Data]]:
    """Each chunk's claimed address and fingerprint, and at most a chunk's worth of bytes."""
    view = memoryview(message)
    while view:
        try:
            digest, mark, compressed, size = _HEADER.unpack_from(view)
            data, view = view[_HEADER.size :][: min(size, CHUNK_SIZE)], view[_HEADER.size + size :]
            content = zlib.decompressobj().decompress(data, CHUNK_SIZE) if compressed else data
        except (struct.error, zlib.error) as error:
            raise ProtocolError("a chunk that can't be read") from error
        yield digest.hex(), mark, content


def _encode(batch: list[Located], read: Callable[[str, Location], bytes], saving_that_pays: float) -> bytes:
    parts = []
    for chunk, location in batch:
        data = read(chunk, location)
        packed = zlib.compress(data, 1) if _saves(data, saving_that_pays) else data
        compressed = len(packed) < len(data)
        payload = packed if compressed else data
        parts += [_HEADER.pack(bytes.fromhex(chunk), fingerprint(data), compressed, len(payload)), payload]
    return b"".join(parts)


def _saves(data: bytes, fraction: float) -> bool:
    sample = data[max(0, len(data) - _SAMPLE) // 2 :][:_SAMPLE]
    return fraction < 1 and len(zlib.compress(sample, 1)) < len(sample) * (1 - fraction)
