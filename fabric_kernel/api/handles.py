"""Handles on what goes on in the background: a command or code that `start` began, and a forwarded port."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from fabric_kernel.api.arguments import check_given
from fabric_kernel.api.results import Execution, Result
from fabric_kernel.api.runs import Collector
from fabric_kernel.errors import SandboxTimeoutError
from fabric_kernel.sandbox.tasks import cancel
from fabric_kernel.supervisor.forwards import Forward, Forwards

_MAX_UNREAD = 16 << 20
_INTERRUPTED = 130


class AsyncHandle:
    """Get one from `start`. The work ends with its sandbox at the latest."""

    def __init__(self, run: Callable[[Collector], Coroutine[Any, Any, Execution]]) -> None:
        self._unread: deque[str] = deque()
        self._unread_size = 0
        self._collector = Collector(self._add, self._add)
        self.task = asyncio.create_task(run(self._collector))
        self.task.add_done_callback(lambda _: self.status)  # Its error is for `wait`, not for asyncio's log.

    @property
    def status(self) -> str:
        """`running`, `done`, `failed` or `cancelled`."""
        if not self.task.done():
            return "running"
        if self.task.cancelled():
            return "cancelled"
        return "failed" if self.task.exception() or self.task.result().exit_code else "done"

    @property
    def stdout(self) -> str:
        """All of it so far, as are `stderr` and `results`."""
        return self._collector.so_far().stdout

    @property
    def stderr(self) -> str:
        return self._collector.so_far().stderr

    @property
    def results(self) -> list[Result]:
        return self._collector.so_far().results

    async def read(self) -> str:
        """What has been printed to either stream since the last call. It does not wait."""
        await asyncio.sleep(0)
        pieces, self._unread, self._unread_size = self._unread, deque(), 0
        return "".join(pieces)

    async def wait(self, timeout: float | None = None) -> Execution:
        """The result. A timeout or an interrupt ends only the wait."""
        check_given(timeout=timeout)
        if not (await asyncio.wait([self.task], timeout=timeout))[0]:
            message = f"It still runs after {timeout:g} s. Wait again, or cancel it."
            raise self._collector.attach_to(SandboxTimeoutError(message))
        return self._collector.finish(_INTERRUPTED) if self.task.cancelled() else self.task.result()

    async def cancel(self) -> None:
        """Kill a command and all that it started, or interrupt code. Harmless once it has ended."""
        await cancel(self.task)

    def _add(self, text: str) -> None:
        self._unread.append(text)
        self._unread_size += len(text)
        while self._unread_size > _MAX_UNREAD and len(self._unread) > 1:
            self._unread_size -= len(self._unread.popleft())

    def __repr__(self) -> str:
        return f"<Handle, {self.status}>"


class AsyncForward:
    """Get one from `forward`."""

    def __init__(self, forwards: Forwards, forward: Forward) -> None:
        self._forwards, self._forward, self.port = forwards, forward, forward.port

    @property
    def local_port(self) -> int:
        return self._forward.local_port

    @property
    def url(self) -> str:
        return self._forward.url

    async def stop(self) -> None:
        """Close the port and its connections. Harmless twice."""
        if self._forwards.by_port.get(self.port) is self._forward:
            await self._forwards.stop(self.port)

    async def __aenter__(self) -> AsyncForward:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def __repr__(self) -> str:
        return f"<Forward of port {self.port} to {self.url}>"
