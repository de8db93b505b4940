"""Carries Dask's connections between the sandboxes of one cluster. It passes bytes, and reads none."""

from __future__ import annotations

import asyncio
import contextlib

from fabric_kernel.common.requests import cluster as cluster_requests
from fabric_kernel.common.requests.cluster import CONTROL_PORT, Dial
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.errors import FabricError
from fabric_kernel.link.answers import checked
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.tasks import Tasks, cancel, together

_MAX_CONNECTIONS = 2048
"""From one sandbox. Dask's own limit is 512 for each process."""


class Relay:
    def __init__(self, reporter: Reporter) -> None:
        self._tasks = Tasks(reporter)
        self._members: dict[str, LiveSandbox] = {}
        self._serving: dict[str, asyncio.Task[None]] = {}
        self._ends: dict[asyncio.Task[None], tuple[str, str]] = {}
        self._given_up: set[str] = set()

    async def add(self, sandbox: LiveSandbox) -> None:
        """From now on it reaches the other members, and they reach it."""
        with contextlib.ExitStack() as undo:
            dials = undo.enter_context(sandbox.channel(cluster_requests.dials))
            await dials.receive()
            undo.pop_all()
        self._members[sandbox.id] = sandbox
        self._serving[sandbox.id] = self._tasks.start(self._serve(sandbox, dials), "Carrying Dask's traffic")

    async def remove(self, sandbox: LiveSandbox) -> None:
        self._members.pop(sandbox.id, None)
        await cancel(self._serving.pop(sandbox.id, None))

    def hang_up(self, sandbox_id: str) -> None:
        """Dask would wait for ever on a member whose link is down. Until it is back, connections fail."""
        self._given_up.add(sandbox_id)
        for task, ends in self._ends.items():
            if sandbox_id in ends:
                task.cancel()

    def cut(self) -> None:
        """Pass nothing more, from this very moment."""
        self._members.clear()
        for task in self._serving.values():
            task.cancel()

    async def _serve(self, sandbox: LiveSandbox, dials: Channel) -> None:
        connections: set[asyncio.Task[None]] = set()
        try:
            with dials, contextlib.suppress(FabricError):  # Whoever owns the sandbox hears of its end.
                while (message := await dials.receive_json()) is not None:
                    dial: Dial = checked(message, Dial)
                    self._given_up.discard(sandbox.id)
                    task = self._tasks.start(self._carry(sandbox, dial), "Carrying a connection of Dask's")
                    connections.add(task)
                    self._ends[task] = sandbox.id, dial["to"]
                    task.add_done_callback(self._ends.pop)
                    task.add_done_callback(connections.discard)
                    if len(connections) >= _MAX_CONNECTIONS:
                        await asyncio.wait(connections, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(*connections)

    async def _carry(self, sandbox: LiveSandbox, dial: Dial) -> None:
        # Any fault closes the connection at both ends, and Dask knows what to do about that.
        with (
            contextlib.suppress(FabricError, EOFError),
            sandbox.channel(cluster_requests.carry, number=dial["number"]) as near,
        ):
            peer = self._members.get(dial["to"])
            if peer and dial["port"] != CONTROL_PORT and (peer.is_connected or peer.id not in self._given_up):
                with peer.channel(cluster_requests.connect, port=dial["port"]) as far:
                    await together(self._pass(near, far), self._pass(far, near))

    async def _pass(self, source: Channel, destination: Channel) -> None:
        async for message in source:
            if not self._members:
                break
            await destination.send(message)
        destination.finish()
        await destination.result()  # Leaving sooner would drop what is still to be sent.
        raise EOFError
