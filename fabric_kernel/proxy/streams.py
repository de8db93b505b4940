"""The byte streams that the proxy joins, and HTTP/1.1 on top of one."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Coroutine
from typing import Any, Protocol

import h11

from fabric_kernel.common.loopback import PIECE
from fabric_kernel.common.wire.channel import Channel


class Stream(Protocol):
    async def read(self) -> bytes:
        """The next piece, or b"" at the end."""

    async def write(self, data: bytes) -> None: ...

    def finish(self) -> None:
        """Write no more."""


class ChannelStream:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._is_finished = False

    async def read(self) -> bytes:
        return await self._channel.receive() or b""

    async def write(self, data: bytes) -> None:
        await self._channel.send(data)

    def finish(self) -> None:
        if not self._is_finished:
            self._is_finished = True
            self._channel.finish()


class SocketStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def read(self) -> bytes:
        return await self.reader.read(PIECE)

    async def write(self, data: bytes) -> None:
        self.writer.write(data)
        await self.writer.drain()

    def finish(self) -> None:
        if self.writer.can_write_eof():
            self.writer.write_eof()
        else:
            self.writer.close()


class TlsServerStream:
    """Decrypts another stream. asyncio does that only for a socket."""

    def __init__(self, inner: Stream, context: ssl.SSLContext, received: bytes) -> None:
        self._inner, self._incoming, self._outgoing = inner, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._incoming.write(received)

    async def read(self) -> bytes:
        while True:
            try:
                return self._tls.read(PIECE)  # The first call also shakes hands.
            except ssl.SSLWantReadError:
                await self._flush()
            if not (data := await self._inner.read()):
                return b""
            self._incoming.write(data)

    async def write(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    def finish(self) -> None:
        self._inner.finish()

    async def _flush(self) -> None:
        if data := self._outgoing.read():
            await self._inner.write(data)


class HttpPeer:
    """One end of an HTTP/1.1 connection."""

    def __init__(self, stream: Stream, role: type[h11.CLIENT | h11.SERVER], received: bytes = b"") -> None:
        self.stream, self.state = stream, h11.Connection(role)
        if received:
            self.state.receive_data(received)

    async def receive(self) -> Any:
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(await self.stream.read())
        return event

    async def send(self, event: h11.Event) -> None:
        if data := self.state.send(event):
            await self.stream.write(data)

    def start_next_request(self) -> bool:
        """Returns False if the connection can't take another."""
        if is_done := self.state.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self.state.start_next_cycle()
        return is_done

    @property
    def unread(self) -> bytes:
        """What has arrived beyond the last event."""
        return self.state.trailing_data[0]


async def copy(source: Stream, destination: Stream, first: bytes = b"") -> None:
    if first:
        await destination.write(first)
    while data := await source.read():
        await destination.write(data)
    destination.finish()


async def both_ways(outward: Coroutine[Any, Any, None], inward: Coroutine[Any, Any, None]) -> None:
    """Run the two directions of a connection. The first failure ends the other, and is raised."""
    tasks = [asyncio.create_task(outward), asyncio.create_task(inward)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
