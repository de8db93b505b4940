"""TCP connections to a loopback port, carried on a channel."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.wire.channel import Channel

PIECE = 256 << 10


def network_name() -> str:
    """The same text for two processes if, and only if, they have the same loopback."""
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


async def open_loopback(port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """A server that listens on `localhost` may have taken either address."""
    for address in ("127.0.0.1", "::1"):
        with contextlib.suppress(OSError):
            return await asyncio.open_connection(address, port, limit=PIECE)
    raise AgentError(f"Nothing listens on port {port}. Start the server, then try again.", "not-found")


async def splice(channel: Channel, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Carry bytes until both directions have ended, each on its own and at its reader's pace."""

    async def outward() -> None:
        while data := await reader.read(PIECE):
            try:
                await channel.send(data)
            except Exception:
                return  # `inward` meets the same error, once it has passed on all that came before it.
        channel.finish()

    async def inward() -> None:
        async for data in channel:
            writer.write(data)
            await writer.drain()
        writer.write_eof()

    directions = [asyncio.ensure_future(outward()), asyncio.ensure_future(inward())]
    try:
        await asyncio.gather(*directions)
    finally:
        writer.close()
        for direction in directions:
            direction.cancel()
        await asyncio.gather(*directions, return_exceptions=True)
