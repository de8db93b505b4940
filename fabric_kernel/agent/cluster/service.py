"""The `cluster` service: Dask's connections that go through the host, and the worker's process."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
from typing import TYPE_CHECKING

from fabric_kernel.agent.cluster.streams import Budget, carry_stream
from fabric_kernel.common.cluster.sockets import listening_socket, relay_socket
from fabric_kernel.common.loopback import PIECE
from fabric_kernel.common.requests import cluster as cluster_requests
from fabric_kernel.common.requests.cluster import CONTROL_PORT, Dial
from fabric_kernel.common.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent

_LAUNCH = os.path.join(os.path.dirname(__file__), "launch.py")
# What Dask sets for the workers that it starts itself, and the hash seed of every kernel.
_DEFAULTS = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "MALLOC_TRIM_THRESHOLD_": "65536",
    "PYTHONHASHSEED": "0",
}


class Service:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._id = os.path.basename(agent.layout.sockets).rpartition("-")[0]
        self._numbers = itertools.count()
        self._waiting: dict[int, tuple[asyncio.StreamReader, asyncio.StreamWriter]] = {}
        self._budget = Budget()

    @cluster_requests.dials.handler
    async def dials(self, channel: Channel) -> None:
        async def announce(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            to, port = (await reader.readline()).decode().split()
            self._waiting[number := next(self._numbers)] = reader, writer
            await channel.send_json(Dial(number=number, to=to, port=int(port)))

        server = await asyncio.start_unix_server(announce, relay_socket(self._id), limit=PIECE, backlog=2048)
        try:
            await channel.send(b"")
            await channel.receive()
        finally:
            server.close()
            while self._waiting:
                self._waiting.popitem()[1][1].close()

    @cluster_requests.carry.handler
    async def carry(self, channel: Channel, number: int) -> None:
        await carry_stream(channel, *self._waiting.pop(number), self._budget)

    @cluster_requests.connect.handler
    async def connect(self, channel: Channel, port: int) -> None:
        streams = await asyncio.open_unix_connection(listening_socket(self._id, port), limit=PIECE)
        await carry_stream(channel, *streams, self._budget)

    @cluster_requests.control.handler
    async def control(self, channel: Channel) -> None:
        path = listening_socket(self._id, CONTROL_PORT)
        reader, writer = await asyncio.open_unix_connection(path, limit=4 * PIECE)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            channel.listen(lambda order: writer.write(order + b"\n"))
            async for news in reader:
                await channel.send(news)

    @cluster_requests.work.handler
    async def work(self, channel: Channel) -> int:
        agent = self._agent
        # What a worker spills goes with the sandbox, and /tmp may be memory.
        argv = [agent.python, _LAUNCH, agent.layout.private]
        return await agent.service("commands").run(channel, argv, env=_DEFAULTS | agent.env)
