"""The one way in which files and variables cross the link: as records, of which only the missing are sent.

The sender offers the digests of a batch's pieces, and the receiver answers which of them it lacks. The batch
follows without the others, coded. Offers run ahead, so a whole transfer waits for one round trip.
"""

from __future__ import annotations

import itertools
import json
import struct
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from fabric_kernel.common.chunks import coding
from fabric_kernel.common.chunks.addresses import Data
from fabric_kernel.common.chunks.pieces import DIGEST_SIZE, LARGEST, Cutter, digest_of
from fabric_kernel.common.chunks.route import Route
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.wire import frames
from fabric_kernel.common.wire.channel import Channel, decode_json
from fabric_kernel.common.wire.frames import ProtocolError

OFFER, LACKING, BATCH = b"o", b"l", b"b"
_OFFERED = struct.Struct(f"!{DIGEST_SIZE}sI")
_BLOCK, _BATCH, _RECORDS = 512 << 10, 2 << 20, 250
_LARGEST_BATCH = 4 * _BATCH
_AHEAD, _BATCHES_AHEAD = 24 << 20, 64
# Less than this is sent sooner than a round trip ends.
_WORTH_ASKING = 300 << 10
_WORTH_A_DIGEST = 16 << 10
# In bytes a second: what cutting and compressing manage, and what no home connection does.
_ZSTD_RATE, _DEFLATE_RATE, _NOT_AT_HOME = 150e6, 50e6, 40e6
# Coding this much takes a moment on any link.
_ALWAYS_CODED = 16 << 20


class Record(NamedTuple):
    header: dict[str, Any]
    data: Data = b""
    digest: bytes = b""
    """Only a piece that has one is offered."""
    offset: int = 0
    """Of `data`, in its file or chunk."""
    name: str = ""
    """Of what it is part of, so that the receiver can look in its own earlier version."""


class Outlet:
    """The sending end of one transfer."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._is_fast = route.local
        self._answers: deque[bytes] = deque()
        self._has_offered = False

    def pieces(self, blocks: Iterable[bytes], *, is_update: bool = False) -> Iterator[tuple[bytes, bytes]]:
        """Data and digests. On a fast link, only what `is_update` of something there is worth cutting."""
        cutter = Cutter()

        def named(pieces: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
            return ((piece, digest_of(piece) if len(piece) >= _WORTH_A_DIGEST else b"") for piece in pieces)

        for block in blocks:
            if self._route.local or (self._is_fast and not is_update):
                yield from named(cutter.finish())
                yield block, b""
            else:
                yield from named(cutter.feed(block))
        yield from named(cutter.finish())

    async def send(
        self,
        channel: Channel,
        records: Generator[Record, None, None],
        on_sent: Callable[[int], None] = lambda size: None,
        on_reply: Callable[[bytes], None] = lambda message: None,
    ) -> None:
        """`records` is run in a thread. `on_reply` hears whatever else the receiver says meanwhile."""
        waiting: deque[tuple[list[Record], int, bool]] = deque()
        ahead, has_more = 0, True
        done, sent, waited, self._route.proven_rate = 0, 0, 0.0, 0.0
        try:
            while has_more or waiting:
                if reads := has_more and ahead < _AHEAD and len(waiting) < _BATCHES_AHEAD:
                    batch, size, has_more = await in_thread(_next_batch, records)
                    if batch:
                        waiting.append((batch, size, self._offer(channel, batch)))
                        ahead += size
                if waiting and (self._answers or not waiting[0][2]):
                    batch, size, is_offered = waiting.popleft()
                    answer = self._answers.popleft() if is_offered else None
                    channel.send_nowait(message := await in_thread(self._encode, batch, answer))
                    done, sent, ahead = done + size, sent + len(message), ahead - size
                    on_sent(size)
                elif waiting and not reads:
                    await self._hear(channel, on_reply)
                paused = time.monotonic()
                while await channel.room_or_news():
                    await self._hear(channel, on_reply)
                waited += time.monotonic() - paused
                self._judge(done, sent, waited)
        finally:
            records.close()

    def _judge(self, done: int, sent: int, waited: float) -> None:
        """A link is fast once it has shown so, while waiting for it costs less than coding would."""
        route = self._route
        keeps_up = sent > waited * (_ZSTD_RATE if route.compressor else _DEFLATE_RATE)
        self._is_fast = route.local or (
            done > _ALWAYS_CODED and route.proven_rate > _NOT_AT_HOME and keeps_up
        )

    async def _hear(self, channel: Channel, on_reply: Callable[[bytes], None]) -> None:
        if (message := await channel.receive()) is None or len(self._answers) > _BATCHES_AHEAD:
            raise ProtocolError("the wrong answers to an offer")
        if message.startswith(LACKING):
            self._answers.append(message[1:])
        else:
            on_reply(message)

    def _offer(self, channel: Channel, batch: list[Record]) -> bool:
        pieces = [record for record in batch if record.digest]
        if sum(len(piece.data) for piece in pieces) < (1 if self._has_offered else _WORTH_ASKING):
            return False
        parts = []
        for name, group in itertools.groupby(pieces, lambda piece: piece.name):
            rows = b"".join(_OFFERED.pack(piece.digest, len(piece.data)) for piece in group)
            parts += [json.dumps(name).encode(), rows]
        channel.send_nowait(frames.pack([OFFER, *parts]))
        self._has_offered = True
        return True

    def _encode(self, batch: list[Record], answer: bytes | None) -> bytes:
        if answer is not None and len(answer) != sum(bool(record.digest) for record in batch):
            raise ProtocolError("the wrong answer to an offer")
        lacks = iter(answer or ())
        rows, blocks, filled = [], list[list[Record]](), _BLOCK
        for record in batch:
            is_offered = answer is not None and bool(record.digest)
            size = len(record.data) if not is_offered or next(lacks) else 0
            rows.append((record.header, size, is_offered))
            if size:
                if filled >= _BLOCK:
                    blocks.append([])
                    filled = 0
                blocks[-1].append(record)
                filled += size
            elif is_offered and filled >= LARGEST // 4:
                filled = _BLOCK  # After a gap, numbers no longer line up with those before it.
        listed = self._code(json.dumps(rows, separators=(",", ":")).encode(), 0)
        coded = [self._code(b"".join([each.data for each in block]), block[0].offset) for block in blocks]
        return frames.pack([BATCH, listed, *coded])

    def _code(self, data: bytes, offset: int) -> bytes:
        return coding.plain(data) if self._is_fast else coding.encode(data, offset, self._route.compressor)


def _next_batch(records: Iterator[Record]) -> tuple[list[Record], int, bool]:
    """Records, the size of their data, and whether more may follow."""
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record.data)
        if size >= _BATCH or len(batch) >= _RECORDS:
            return batch, size, True
    return batch, size, False


Wanted = list[tuple[bytes, int]]
"""The digests and sizes of pieces."""


class Inlet:
    """The receiving end of one transfer. Nothing in its messages is trusted."""

    def __init__(self, look_up: Callable[[str, Wanted], list[bytes | None]]) -> None:
        """`look_up` gives those that this computer has, of the pieces of the thing with that name."""
        self._look_up = look_up
        self._offered: deque[tuple[bytes, int, bytes | None]] = deque()
        self._ahead = 0

    async def take(self, channel: Channel, message: bytes, use: Callable[[list[Record]], None]) -> None:
        """Answer an offer, or call `use` in a thread with a batch."""
        kind, *parts = frames.unpack(message, view_over=_BLOCK // 2) or [b""]
        if kind == OFFER and len(parts) % 2 == 0:
            channel.send_nowait(LACKING + await in_thread(self._answer, parts))
        elif kind == BATCH and parts:
            await in_thread(lambda: use(self._decode(parts)))
        else:
            raise ProtocolError("data of an unknown kind")

    def _answer(self, parts: list[Data]) -> bytes:
        answer = bytearray()
        for name, rows in zip(map(decode_json, map(bytes, parts[::2])), parts[1::2], strict=True):
            if type(name) is not str or len(rows) % _OFFERED.size:
                raise ProtocolError("an offer that can't be read")
            wanted: Wanted = list(_OFFERED.iter_unpack(rows))
            self._ahead += sum(size for _, size in wanted)
            if self._ahead > _AHEAD + _LARGEST_BATCH or not all(
                _WORTH_A_DIGEST <= size <= LARGEST for _, size in wanted
            ):
                raise ProtocolError("too large an offer")
            for (digest, size), data in zip(wanted, self._look_up(name, wanted), strict=True):
                self._offered.append((digest, size, data))
                answer.append(data is None)
        return bytes(answer)

    def _decode(self, parts: list[Data]) -> list[Record]:
        rows = decode_json(bytes(coding.decode(parts[0], _LARGEST_BATCH)))
        blocks, room = iter(parts[1:]), _LARGEST_BATCH
        records, block = [], memoryview(b"")
        for row in rows if type(rows) is list else [None]:
            if type(row) is not list or [*map(type, row)] != [dict, int, bool] or row[1] < 0:
                raise ProtocolError("a list that can't be read")
            header, size, is_offered = row
            if size and not block:
                block = memoryview(coding.decode(next(blocks, b""), room))
                room -= len(block)
            data: Data = block[:size]
            block, digest = block[size:], b""
            if is_offered and self._offered:
                digest, size, held = self._offered.popleft()
                self._ahead -= size
                data = held or data
            if len(data) != size or is_offered != bool(digest):
                raise ProtocolError("data that does not match its list")
            records.append(Record(header, data, digest))
        return records
