"""The two ways to a host that can't be dialled: through another host, or through a command."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from typing import Any

import asyncssh

from fabric_kernel.providers.processes import end_child
from fabric_kernel.providers.ssh.channel import FLOW_CONTROL


class Tunnel:
    """A jump host's connection, with a window that does not throttle the one inside it."""

    def __init__(self, connection: asyncssh.SSHClientConnection) -> None:
        self._connection = connection

    async def create_connection(self, factory: Any, host: str, port: int) -> Any:
        return await self._connection.create_connection(factory, host, port, **FLOW_CONTROL)


class ProxyCommand:
    """Runs in a shell and keeps stderr out of the stream, as in OpenSSH. asyncssh's own does neither."""

    def __init__(self, ours: socket.socket, child: asyncio.subprocess.Process) -> None:
        self.socket = ours
        self._child = child
        self._said = b""
        self._listening = asyncio.create_task(self._listen())

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, command: str) -> AsyncIterator[ProxyCommand]:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                child = await asyncio.create_subprocess_shell(
                    f"exec {command}",
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=asyncio.subprocess.PIPE,
                    start_new_session=True,
                )
            proxy = cls(ours, child)
            try:
                yield proxy
            finally:
                proxy._listening.cancel()
                await end_child(child)

    async def last_words(self) -> bytes:
        await asyncio.wait([self._listening], timeout=0.5)
        return self._said

    async def _listen(self) -> None:
        assert self._child.stderr
        while piece := await self._child.stderr.read(4096):
            self._said = (self._said + piece)[-4096:]
