"""The `ports` service: one TCP connection to the sandbox's loopback on each channel."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from typing import TYPE_CHECKING

from fabric_kernel.agent.errors import AgentError
from fabric_kernel.agent.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent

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


class Service:
    def __init__(self, agent: Agent) -> None:
        pass

    async def network(self, channel: Channel) -> str:
        return network_name()

    async def connect(self, channel: Channel, port: int) -> None:
        await splice(channel, *await open_loopback(port))
