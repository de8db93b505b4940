"""The `proxy` service: hands each connection to one of the channels that the host keeps waiting."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from typing import TYPE_CHECKING

from fabric_kernel.agent.proxy import clients
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.loopback import PIECE, splice
from fabric_kernel.common.requests import proxy as proxy_requests
from fabric_kernel.common.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_LOOPBACK = "127.0.0.1"
_LINK_IS_DOWN = "Fabric's proxy runs on the computer that started this sandbox, and the link to it is down"
# A link that was only being renewed is back by then.
_RECONNECT_SECONDS = 2.0
_CONNECT_SECONDS = 30.0
_TRIES_FOR_THE_PORT = 6000


class Service:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._server: asyncio.Server | None = None
        self._own_proxies = clients.own_proxies(agent.env)
        self._patience = 0.0
        self._waiting: dict[Channel, asyncio.Future[Streams]] = {}
        self._newest: Channel | None = None
        self._changed, self._turn = asyncio.Event(), asyncio.Lock()

    @proxy_requests.listen.handler
    async def listen(
        self, channel: Channel, port: int, login: str, bypass: list[str], certificates: str, patience: float
    ) -> dict[str, str]:
        self._patience = patience
        if self._server is None:
            try:
                self._server = await asyncio.start_server(self._hand_over, _LOOPBACK, port, limit=PIECE)
            except OSError:
                self._server = await asyncio.start_server(self._hand_over, _LOOPBACK, 0, limit=PIECE)
                self._inheriting = asyncio.ensure_future(self._inherit(port))
            url = f"http://{login}@{_LOOPBACK}:{self._server.sockets[0].getsockname()[1]}"
            folder = os.path.join(self._agent.layout.private, "proxy")
            self._agent.env |= clients.environment(self._agent.env, folder, url, bypass, certificates)
        return self._own_proxies

    @proxy_requests.accept.handler
    async def accept(self, channel: Channel) -> None:
        self._waiting[channel] = arrival = asyncio.get_running_loop().create_future()
        self._newest = channel
        self._changed.set()
        try:
            reader, writer = await arrival
        finally:
            self._waiting.pop(channel, None)
        await _Connection(channel, reader, writer).serve(self._agent, self._patience)

    async def _inherit(self, port: int) -> None:
        """The sandbox that cells came from may still have the port, which clients that moved may know."""
        for _ in range(_TRIES_FOR_THE_PORT):
            await asyncio.sleep(0.1)
            with contextlib.suppress(OSError):
                self._server = await asyncio.start_server(self._hand_over, _LOOPBACK, port, limit=PIECE)
                return

    async def _hand_over(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if _owner(writer) not in (None, 0, os.getuid()):
            writer.close()
            return
        began = time.monotonic()
        async with self._turn:
            arrival = await self._free_channel(began)
        if arrival:
            arrival.set_result((reader, writer))
        else:
            await reader.read(PIECE)  # Closing with a request unread would reset the connection.
            _fail(writer, _LINK_IS_DOWN)

    async def _free_channel(self, began: float) -> asyncio.Future[Streams] | None:
        """A host sends a new channel for each that is taken, so this waits for as long as one is heard."""
        while True:
            for channel, arrival in self._waiting.items():
                if channel.connected and not arrival.done():
                    return self._waiting.pop(channel)
            has_host = self._newest and self._newest.connected and self._agent.silence() < self._patience
            if not has_host and time.monotonic() - began > _RECONNECT_SECONDS:
                return None
            self._changed.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), 0.25)


class _Connection:
    def __init__(self, channel: Channel, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._channel, self._reader, self._writer = channel, reader, writer
        self._is_decided = False

    async def serve(self, agent: Agent, patience: float) -> None:
        """End the connection when the host has been away for `patience` seconds."""
        work = asyncio.ensure_future(self._through_host())
        try:
            while not (await asyncio.wait([work], timeout=0.5))[0]:
                if agent.silence() > patience:
                    if not self._is_decided:
                        _fail(self._writer, _LINK_IS_DOWN)
                    raise AgentError(_LINK_IS_DOWN)
            if direct := work.result():
                # The channel has done its part, and the host must not be needed any longer.
                task = asyncio.ensure_future(self._without_host(*direct))
                _direct.add(task)
                task.add_done_callback(_direct.discard)
                return
        except BaseException:
            work.cancel()
            self._writer.close()
            raise
        self._writer.close()

    async def _through_host(self) -> tuple[str, int, bytes, bytes] | None:
        """Returns where to connect and what to say to each end, if the host stays out of it."""
        channel = self._channel
        decision: proxy_requests.Decision | None = {"do": "read on"}
        while decision and decision["do"] == "read on":
            await channel.send(await self._reader.read(PIECE))
            decision = await channel.receive_json()
        self._is_decided = True
        if decision is None:
            return None
        if decision["do"] == "carry":
            await splice(channel, self._reader, self._writer)
            return None
        return (
            decision["host"],
            decision["port"],
            await channel.receive() or b"",
            await channel.receive() or b"",
        )

    async def _without_host(self, host: str, port: int, for_client: bytes, for_server: bytes) -> None:
        try:
            opening = asyncio.open_connection(host, port, limit=PIECE)
            reader, writer = await asyncio.wait_for(opening, _CONNECT_SECONDS)
        except (OSError, asyncio.TimeoutError):
            _fail(self._writer, f"The sandbox can't reach {host}:{port}. If it has no network, add --proxy")
            return
        try:
            self._writer.write(for_client)
            writer.write(for_server)
            await asyncio.gather(_copy(self._reader, writer), _copy(reader, self._writer))
        except OSError:
            self._writer.transport.abort()  # One end was reset, and the other should see that too.
        finally:
            writer.close()
            self._writer.close()


_direct: set[asyncio.Future[None]] = set()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(PIECE):
        writer.write(data)
        await writer.drain()
    writer.write_eof()


def _fail(writer: asyncio.StreamWriter, reason: str) -> None:
    """For a refused tunnel, most clients show only the status line."""
    head = f"HTTP/1.1 502 {reason}\r\nConnection: close\r\nContent-Length: {len(reason) + 2}\r\n\r\n"
    writer.write(f"{head}{reason}.\n".encode())
    writer.close()


def _owner(writer: asyncio.StreamWriter) -> int | None:
    """The user at the other end of a loopback connection, where the system tells."""
    ends = [f"{writer.get_extra_info(end)[1]:04X}" for end in ("peername", "sockname")]
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        try:
            with open(table, encoding="ascii") as file:
                for row in map(str.split, file):
                    if [row[1][-4:], row[2][-4:]] == ends and row[3] == "01":
                        return int(row[7])
        except OSError:
            continue
    return None
