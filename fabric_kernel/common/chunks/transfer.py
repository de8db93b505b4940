"""Chunks on the link. They cross back to back, cut anew by content, since an insertion shifts them all."""

from __future__ import annotations

import asyncio
import functools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from fabric_kernel.common.chunks.addresses import CHUNK_SIZE, Result, fingerprint
from fabric_kernel.common.chunks.holdings import Place
from fabric_kernel.common.chunks.packs import Location
from fabric_kernel.common.chunks.pieces import LARGEST, cut, digest_of
from fabric_kernel.common.chunks.records import Inlet, Outlet, Record
from fabric_kernel.common.chunks.search import Earlier, Search, read_file
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.common.wire.frames import ProtocolError

Located = tuple[str, Location]

_ROW_SIZE = 53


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
        filled += located[1].size + _ROW_SIZE
        if filled >= size:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch


def size_of(chunks: Sequence[Located]) -> int:
    return sum(location.size for _, location in chunks)


class _Run:
    """Follows a stream of chunks, and tells where in them each of its pieces lies."""

    def __init__(self) -> None:
        self.chunks: deque[tuple[str, int]] = deque()
        self._offset = 0

    def advance(self, size: int) -> Place:
        start, end, names = self._offset, self._offset + size, []
        while self.chunks and end >= self.chunks[0][1]:
            chunk, length = self.chunks.popleft()
            names.append(chunk)
            end -= length
        if end and not self.chunks:
            raise ProtocolError("more data than it had announced")
        self._offset = end
        return " ".join([*names, self.chunks[0][0]] if end else names), start


async def send_chunks(
    channel: Channel,
    chunks: Sequence[Located],
    read: Callable[[str, Location], bytes],
    on_sent: Callable[[int], None] = lambda size: None,
) -> None:
    route, outlet, run = channel.route, Outlet(channel.route), _Run()
    announced: list[tuple[str, int, str]] = []

    def blocks() -> Iterator[bytes]:
        for chunk, location in chunks:
            data = read(chunk, location)
            announced.append((chunk, len(data), fingerprint(data).hex()))
            run.chunks.append((chunk, len(data)))
            yield data

    def records() -> Generator[Record, None, None]:
        for data, digest in outlet.pieces(blocks()):
            header, place = {"chunks": announced.copy()} if announced else {}, run.advance(len(data))
            announced.clear()
            if digest:
                route.in_chunks.note(digest, place)
            yield Record(header, data, digest, place[1])
        route.in_chunks.save()

    await outlet.send(channel, records(), on_sent)


async def receive_chunks(
    channel: Channel,
    keep: Callable[[str, bytes, bytes], None],
    read: Callable[[str], bytes],
    earlier: Sequence[str] = (),
    on_received: Callable[[int], None] = lambda size: None,
) -> None:
    """`keep` gets each chunk's claimed address, its claimed fingerprint and its bytes, in a thread.

    `read` gives a chunk that this end has, or b"". `earlier` are those that the new ones probably replace.
    """
    read = functools.lru_cache(4)(read)
    route, run, begun = channel.route, _Run(), bytearray()
    awaited: deque[tuple[str, int, bytes]] = deque()
    sizes: list[int] = []

    def read_piece(place: Place, size: int) -> bytes:
        name, offset = place
        if os.path.isabs(name):
            return read_file(place, size)
        return b"".join(map(read, name.split()))[offset : offset + size]

    def use(records: list[Record]) -> None:
        for header, data, digest, *_ in records:
            for chunk, size, mark in _announced(header, room=CHUNK_SIZE + LARGEST - len(awaited)):
                awaited.append((chunk, size, mark))
                run.chunks.append((chunk, size))
            place = run.advance(len(data))
            if digest:
                route.in_chunks.note(digest, place)
            begun.extend(data)
            while awaited and len(begun) >= awaited[0][1]:
                chunk, size, mark = awaited.popleft()
                keep(chunk, mark, bytes(memoryview(begun)[:size]))
                del begun[:size]
                sizes.append(size)
        route.in_chunks.save()

    version = Earlier(len(earlier) * CHUNK_SIZE, _pieces_of(earlier, read))
    inlet = Inlet(Search([route.in_chunks, route.in_files], read_piece, lambda name: [version]))
    async for message in channel:
        await inlet.take(channel, message, use)
        on_received(sum(sizes))
        sizes.clear()


def _announced(header: dict[str, Any], room: int) -> list[tuple[str, int, bytes]]:
    try:
        chunks = [(bytes.fromhex(c).hex(), size, bytes.fromhex(m)) for c, size, m in header.get("chunks", ())]
        if len(chunks) <= room and all(
            (len(chunk), type(size), len(mark)) == (64, int, 16) and 0 < size <= CHUNK_SIZE
            for chunk, size, mark in chunks
        ):
            return chunks
    except (TypeError, ValueError):
        pass
    raise ProtocolError("a list of chunks that can't be read")


def _pieces_of(chunks: Iterable[str], read: Callable[[str], bytes]) -> Iterator[tuple[bytes, Place]]:
    run = _Run()

    def blocks() -> Iterator[bytes]:
        for chunk in chunks:
            if data := read(chunk):
                run.chunks.append((chunk, len(data)))
                yield data

    for piece in cut(blocks()):
        yield digest_of(piece), run.advance(len(piece))
