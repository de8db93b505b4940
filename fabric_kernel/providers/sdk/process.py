"""A `Process` made of an SDK's calls."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable

from fabric_kernel.config.log import log
from fabric_kernel.errors import TransientError
from fabric_kernel.providers.contract import Process

BUFFER_SIZE = 4 << 20
WRITE_SIZE = 512 << 10
GRACE_SECONDS = 2.0

_BROKEN = "The connection to the sandbox broke."


class Pipe:
    """Holds bytes for one reader, and makes the writer wait while it is full."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._ended = False
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()

    async def put(self, data: bytes | str) -> None:
        while len(self._buffer) >= BUFFER_SIZE and not self._ended:
            self._writable.clear()
            await self._writable.wait()
        if not self._ended:
            self._buffer += data.encode(errors="replace") if isinstance(data, str) else data
            self._readable.set()

    async def get(self) -> bytes:
        while not self._buffer and not self._ended:
            self._readable.clear()
            await self._readable.wait()
        data = bytes(self._buffer)
        self._buffer.clear()
        self._writable.set()
        return data

    def end(self) -> None:
        self._ended = True
        self._readable.set()
        self._writable.set()


class Output:
    """A process's stdout and stderr, as an SDK delivers them."""

    def __init__(self) -> None:
        self.stdout = Pipe()
        self.stderr = Pipe()

    async def put(self, data: bytes, *, stderr: bool) -> None:
        await (self.stderr if stderr else self.stdout).put(data)

    async def copy(self, stdout: AsyncIterable[bytes | str], stderr: AsyncIterable[bytes | str]) -> None:
        """Take both streams to their end. A fault in one stops the other."""

        async def copy_one(source: AsyncIterable[bytes | str], pipe: Pipe) -> None:
            async for piece in source:
                await pipe.put(piece)

        async with asyncio.TaskGroup() as group:
            group.create_task(copy_one(stdout, self.stdout))
            group.create_task(copy_one(stderr, self.stderr))


class SdkProcess(Process):
    """Ends at the first fault of any kind, so that no byte follows one that may be lost.

    `receive` fills the output and returns the exit code. `hang_up` closes the process's stdin.
    """

    def __init__(
        self,
        *,
        receive: Callable[[Output], Awaitable[int]],
        send: Callable[[bytes], Awaitable[object]],
        hang_up: Callable[[], Awaitable[object]],
        output: Output | None = None,
    ) -> None:
        self._output = output or Output()
        self._send, self._hang_up = send, hang_up
        self._can_write = True
        self._closed = False
        self._receiving = asyncio.ensure_future(receive(self._output))
        self._receiving.add_done_callback(self._end)

    def _end(self, receiving: asyncio.Future[int]) -> None:
        self._can_write = False
        self._output.stdout.end()
        self._output.stderr.end()
        if not receiving.cancelled() and (error := receiving.exception()):
            log.debug("A process's output ended with %s", type(error).__name__)

    async def read(self) -> bytes:
        return await self._output.stdout.get()

    async def read_stderr(self) -> bytes:
        return await self._output.stderr.get()

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), WRITE_SIZE):
            if not self._can_write:
                raise TransientError(_BROKEN)
            try:
                await self._send(bytes(data[start : start + WRITE_SIZE]))
            except Exception as error:
                self._can_write = False
                # If the write failed because the process exited, the end of its output is still on their way.
                asyncio.get_running_loop().call_later(GRACE_SECONDS, self._receiving.cancel)
                raise TransientError(_BROKEN) from error

    async def wait(self) -> int:
        await asyncio.wait([self._receiving])
        if self._receiving.cancelled():
            raise TransientError(_BROKEN)
        if error := self._receiving.exception():
            raise TransientError(_BROKEN) from error
        return self._receiving.result()

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._can_write = False
        try:
            async with asyncio.timeout(GRACE_SECONDS):
                await self._hang_up()
        except Exception as error:
            # The process or the network may be gone already. The error's text may hold a key.
            log.debug("Closing a process's stdin failed with %s", type(error).__name__)
        finally:
            self._receiving.cancel()
        await asyncio.wait([self._receiving], timeout=GRACE_SECONDS)
