"""Ready-made `Process`es: over asyncio streams, and over a command on this computer."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fabric_kernel.common.windows import OWN_CONSOLE
from fabric_kernel.errors import TransientError, UnavailableError
from fabric_kernel.providers.contract import Process

READ_SIZE = 1 << 20


class StreamProcess(Process):
    """Reads and writes asyncio streams. Subclasses add `wait` and `close`."""

    def __init__(
        self, stdin: asyncio.StreamWriter, stdout: asyncio.StreamReader, stderr: asyncio.StreamReader
    ) -> None:
        self._stdin, self._stdout, self._stderr = stdin, stdout, stderr

    async def read(self) -> bytes:
        try:
            return await self._stdout.read(READ_SIZE)
        except ConnectionError:
            return b""

    async def read_stderr(self) -> bytes:
        return await self._stderr.read(READ_SIZE)

    async def write(self, data: bytes) -> None:
        try:
            self._stdin.write(data)
            await self._stdin.drain()
        except ConnectionError as error:
            raise TransientError("The connection to the sandbox closed.") from error


class LocalProcess(StreamProcess):
    """A command on this computer, such as `docker exec -i`."""

    def __init__(self, child: asyncio.subprocess.Process) -> None:
        assert child.stdin and child.stdout and child.stderr
        super().__init__(child.stdin, child.stdout, child.stderr)
        self._child = child

    @classmethod
    async def start(
        cls, argv: Sequence[str], *, env: Mapping[str, str] | None = None, cwd: str | None = None
    ) -> LocalProcess:
        pipe = asyncio.subprocess.PIPE
        try:
            # Its own session keeps Jupyter's interrupts and group kills away from the link.
            child = await asyncio.create_subprocess_exec(
                *argv,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=env,
                cwd=cwd,
                limit=READ_SIZE,
                start_new_session=True,
                creationflags=OWN_CONSOLE,
            )
        except OSError as error:
            raise UnavailableError(
                f"Can't run {argv[0]}: {error.strerror}. Install it, or put it on PATH."
            ) from error
        return cls(child)

    def close_stdin(self) -> None:
        self._stdin.close()

    async def wait(self) -> int:
        return await self._child.wait()

    async def close(self) -> None:
        await end_child(self._child)


async def end_child(child: asyncio.subprocess.Process) -> None:
    """Kill it and drop its pipes, which a process in the background may hold for ever. Harmless twice."""
    if child.returncode is None:
        # `child.kill()` and closing its transport poll, which takes the exit code from asyncio's watcher.
        with contextlib.suppress(OSError):
            os.kill(child.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    if child.stdin and child.stdin.transport.get_write_buffer_size():
        child.stdin.transport.abort()
    for number in range(3):
        if pipe := child._transport.get_pipe_transport(number):  # type: ignore[attr-defined]
            pipe.close()
    await child.wait()


class Finished(NamedTuple):
    code: int
    stdout: bytes
    stderr: bytes


async def run_to_end(process: Process) -> Finished:
    """Collect a process's output and exit code, and close it."""

    async def drain(stderr: bool) -> bytes:
        pieces = []
        while piece := await (process.read_stderr() if stderr else process.read()):
            pieces.append(piece)
        return b"".join(pieces)

    try:
        stdout, stderr = await asyncio.gather(drain(False), drain(True))
        return Finished(await process.wait(), stdout, stderr)
    finally:
        await process.close()
