"""Ports on this computer's loopback that lead to wherever cells run now."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import time
from dataclasses import dataclass, field

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.loopback import PIECE, network_name, open_loopback, splice
from fabric_kernel.common.requests import ports as ports_requests
from fabric_kernel.errors import ConflictError, FabricError, NotFoundError
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime
from fabric_kernel.sandbox.tasks import Tasks, cancel, together
from fabric_kernel.supervisor.activity import Activity

_LOOPBACK = "127.0.0.1"
_DYING_SECONDS = 2.0


@dataclass
class Forward:
    port: int
    local_port: int
    listener: asyncio.Server | None = None
    """None while the server itself is on this computer's network, at this very port."""
    connections: set[asyncio.Task[None]] = field(default_factory=set)
    told_of_refusal: bool = False

    @property
    def url(self) -> str:
        return f"http://{_LOOPBACK}:{self.local_port}"

    def stop_listening(self) -> None:
        if self.listener:
            self.listener.close()
        self.listener = None


class Forwards:
    def __init__(self, reporter: Reporter, activity: Activity, runtime: Runtime | None) -> None:
        self.by_port: dict[int, Forward] = {}
        self._reporter, self._activity, self._runtime = reporter, activity, runtime
        self._tasks = Tasks(reporter)
        self._shared: dict[str, bool] = {}

    def lead_to(self, runtime: Runtime | None) -> None:
        """New connections go there, or with None are dropped."""
        self._runtime = runtime

    async def open(self, port: int, local_port: int | None) -> Forward:
        """Without `local_port`: the one in use already, else the same number, else any free one."""
        earlier = self.by_port.get(port)
        if earlier and local_port in (None, earlier.local_port):
            return earlier
        forward, shared = Forward(port, local_port or port), await self._shares_network()
        if not (shared and forward.local_port == port):
            try:
                await self._listen(forward, forward.local_port)
            except OSError as error:
                if local_port:
                    cause = os.strerror(error.errno or 0).lower()
                    raise ConflictError(
                        f"Port {local_port} of this computer can't be used: {cause}. "
                        "Name another, or leave LOCAL out to get a free one."
                    ) from error
        if not (forward.listener or local_port):
            await self._listen(forward, 0)
        await self.stop(port)
        self.by_port[port] = forward
        return forward

    async def stop(self, port: int) -> None:
        if forward := self.by_port.pop(port, None):
            forward.stop_listening()
            await cancel(*forward.connections)

    async def close(self) -> None:
        for port in list(self.by_port):
            await self.stop(port)

    async def follow(self) -> None:
        """After a move: leave a port to a server that now needs it here, or take it back."""
        for forward in list(self.by_port.values()):
            if forward.local_port != forward.port or self._runtime is None:
                continue
            if await self._shares_network():
                forward.stop_listening()
            elif forward.listener is None:
                try:
                    await self._take_back(forward)
                except OSError:
                    await self._listen(forward, 0)
                    self._reporter.notice(
                        f"Port {forward.port} of this computer is taken, so the sandbox's port "
                        f"{forward.port} is now at {forward.url}."
                    )

    async def _take_back(self, forward: Forward) -> None:
        """The server in the sandbox that was left has been killed, but may not have let go of its port."""
        deadline = time.monotonic() + _DYING_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                return await self._listen(forward, forward.port)
            await asyncio.sleep(0.02)
        await self._listen(forward, forward.port)

    async def _shares_network(self) -> bool:
        sandbox = self._runtime
        if not isinstance(sandbox, LiveSandbox):
            return True
        if sandbox.id not in self._shared:
            name = await sandbox.while_reachable(sandbox.call(ports_requests.network))
            self._shared[sandbox.id] = name == network_name()
        return self._shared[sandbox.id]

    async def _listen(self, forward: Forward, local_port: int) -> None:
        accept = functools.partial(self._accept, forward)
        forward.listener = await asyncio.start_server(accept, _LOOPBACK, local_port, limit=PIECE)
        forward.local_port = forward.listener.sockets[0].getsockname()[1]

    def _accept(self, forward: Forward, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = self._tasks.start(self._serve(forward, reader, writer), f"A connection to {forward.url}")
        forward.connections.add(task)
        task.add_done_callback(forward.connections.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _serve(
        self, forward: Forward, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._activity.touch()  # A sandbox whose app is in use is not idle.
        try:
            if await self._leads_back_here(forward):
                return
            if isinstance(self._runtime, LiveSandbox):
                with self._runtime.channel(ports_requests.connect, port=forward.port) as channel:
                    await splice(channel, reader, writer)
                    await channel.result()  # Leaving sooner would drop what is still to be sent.
            elif self._runtime:
                server_reader, server_writer = await open_loopback(forward.port)
                with contextlib.closing(server_writer):
                    await together(_copy(reader, server_writer), _copy(server_reader, writer))
        except (FabricError, AgentError, OSError) as error:
            if type(error) in (NotFoundError, AgentError) and not forward.told_of_refusal:
                forward.told_of_refusal = True
                self._reporter.notice(
                    f"A connection to {forward.url} was dropped, because nothing listened on port "
                    f"{forward.port} where cells run. Start the server there."
                )

    async def _leads_back_here(self, forward: Forward) -> bool:
        own = {each.local_port for each in self.by_port.values() if each.listener}
        return forward.port in own and await self._shares_network()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(PIECE):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
