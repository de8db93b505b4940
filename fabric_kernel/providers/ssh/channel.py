"""A `Process` on an SSH channel."""

from __future__ import annotations

from typing import Any

import asyncssh

from fabric_kernel.errors import TransientError
from fabric_kernel.providers.contract import Process
from fabric_kernel.providers.processes import READ_SIZE
from fabric_kernel.providers.ssh.shell import CONNECTION_LOST

# The default window of 2 MB holds downloads over a 50 ms link to 20 MB/s.
FLOW_CONTROL: dict[str, Any] = {"window": 16 << 20, "max_pktsize": 128 << 10}


class ChannelProcess(Process):
    def __init__(self, process: asyncssh.SSHClientProcess[bytes]) -> None:
        self._process = process
        # With a write always waiting, the window is refilled the moment that the host opens it.
        process.channel.set_write_buffer_limits(high=READ_SIZE, low=READ_SIZE // 2)

    async def read(self) -> bytes:
        return await _read(self._process.stdout)

    async def read_stderr(self) -> bytes:
        return await _read(self._process.stderr)

    async def write(self, data: bytes) -> None:
        try:
            self._process.stdin.write(data)
            await self._process.stdin.drain()
        except (OSError, asyncssh.Error) as error:
            raise TransientError("The SSH connection closed.") from error

    async def wait(self) -> int:
        await self._process.channel.wait_closed()
        code = self._process.returncode
        return CONNECTION_LOST if code is None else code

    async def close(self) -> None:
        # Waits for nothing: the host may be out of reach.
        self._process.channel.abort()


async def _read(stream: asyncssh.SSHReader[bytes]) -> bytes:
    try:
        return await stream.read(READ_SIZE)
    except (OSError, asyncssh.Error):
        return b""
