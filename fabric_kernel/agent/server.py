"""The agent: accepts connections, and runs each request in the service that it names."""

from __future__ import annotations

import asyncio
import importlib
import os
import shutil
import socket
import sys
import time
from typing import Any

from fabric_kernel.agent.connection import Connection
from fabric_kernel.agent.descriptors import Admit
from fabric_kernel.agent.kernel.interpreter import Interpreter
from fabric_kernel.common.chunks.route import Route
from fabric_kernel.common.errors import AgentError, describe_failure
from fabric_kernel.common.layout import Layout, disk_id
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.common.wire.greeting import greeting
from fabric_kernel.common.wire.session import Session

# The request `files.read` is `Service(agent).read(channel, **params)` in the module named here.
# A service is made at its first request, and what the method returns goes to the host as JSON.
SERVICES = {
    "agent": "fabric_kernel.agent.lifetime",
    "kernel": "fabric_kernel.agent.kernel.service",
    "commands": "fabric_kernel.agent.commands",
    "files": "fabric_kernel.agent.files.service",
    "chunks": "fabric_kernel.agent.chunks.service",
    "packages": "fabric_kernel.agent.packages.service",
    "proxy": "fabric_kernel.agent.proxy.service",
    "job": "fabric_kernel.agent.job.service",
    "git": "fabric_kernel.agent.git",
    "profile": "fabric_kernel.agent.profile",
    "usage": "fabric_kernel.agent.usage",
    "ports": "fabric_kernel.agent.ports",
    "cluster": "fabric_kernel.agent.cluster.service",
}
_MAX_IDLE_CLIENTS = 8


class Client:
    """One host process, across all its connections."""

    def __init__(self, agent: Agent) -> None:
        self.session = Session(self._open, self._cancel)
        self.connection: Connection | None = None
        self._agent = agent
        self._tasks: dict[Channel, asyncio.Task[None]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def dismiss(self) -> None:
        self.session.fail(AgentError("The host has left."))
        for task in self._tasks.values():
            task.cancel()

    def _open(self, channel: Channel, method: str) -> None:
        task = self._tasks[channel] = asyncio.ensure_future(self._answer(channel, method))
        task.add_done_callback(lambda _: self._tasks.pop(channel))

    def _cancel(self, channel: Channel) -> None:
        if task := self._tasks.get(channel):
            task.cancel()

    async def _answer(self, channel: Channel, method: str) -> None:
        try:
            params = await channel.receive_json()
            service, _, name = method.partition(".")
            channel.respond({"value": await getattr(self._agent.service(service), name)(channel, **params)})
        except Exception as error:
            channel.respond(describe_failure(error))


class Agent:
    def __init__(self, layout: Layout, parent: int, spare: Interpreter | None, *, revived: bool) -> None:
        self.layout = layout
        self.spare = spare
        """An interpreter that was started ahead, for the first kernel."""
        self.parent = parent
        """The process that all of this sandbox's processes descend from."""
        self.env = dict(os.environ)
        """The environment of cells and commands, with forwarded values and the package layer's PATH."""
        self.python = sys.executable
        """The interpreter that runs cells."""
        self.folder = layout.workspace
        """Where cells and commands start."""
        self.secret_names: list[str] = []
        self.route = Route(local=layout.local, folder=None if layout.local else layout.data or layout.cache)
        self.stopping = asyncio.Event()
        self.exit_code = 0
        self._revived = revived
        self._born = time.monotonic()
        self._clients: dict[str, Client] = {}
        self._services: dict[str, Any] = {}

    def service(self, name: str) -> Any:
        if name not in self._services:
            self._services[name] = importlib.import_module(SERVICES[name]).Service(self)
        return self._services[name]

    @property
    def has_host(self) -> bool:
        return any(client.session.connected for client in self._clients.values())

    def silence(self) -> float:
        """Seconds since any host was heard."""
        heard = [client.connection.heard for client in self._clients.values() if client.connection]
        return time.monotonic() - max(heard, default=self._born)

    async def serve(self, listener: socket.socket, admit: Admit) -> None:
        asyncio.get_running_loop().add_reader(listener, self._accept, listener, admit)
        self.service("agent")
        await self.stopping.wait()
        shutil.rmtree(self.layout.sockets, ignore_errors=True)
        # Threads that are busy with a scan or a hash must not hold the sandbox open.
        os._exit(self.exit_code)

    def _accept(self, listener: socket.socket, admit: Admit) -> None:
        carrier = listener.accept()[0]
        carrier.settimeout(5)
        try:
            request, stdin, stdout = admit(carrier)
        except (OSError, ValueError):
            carrier.close()
            return
        client = self._clients.pop(request["session"], None)
        resumed = client is not None
        self._dismiss_oldest()
        client = self._clients[request["session"]] = client or Client(self)
        client.session.route = self.route
        if client.connection:
            client.connection.close()
        if resumed:
            client.session.resume(request["received"])
        hello = greeting(
            request,
            resumed=resumed,
            received=client.session.received,
            workspace=self.layout.workspace,
            disk=disk_id(self.layout.data),
            temporary_disk=self.layout.temporary_disk,
            revived=self._revived,
            zstd=self.route.compressor is not None,
        )
        client.connection = Connection(client.session, carrier, stdin, stdout, hello, request["text"])

    def _dismiss_oldest(self) -> None:
        """Hosts that left hold no requests; one that only lost its connection is kept the longest."""
        idle = [name for name, client in self._clients.items() if not client.session.connected]
        idle.sort(key=lambda name: self._clients[name].busy)
        for name in idle[: max(0, len(idle) - _MAX_IDLE_CLIENTS)]:
            self._clients.pop(name).dismiss()
