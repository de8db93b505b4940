"""Runs coroutines on a background loop, for callers that block: any thread, even one with its own loop."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fabric_kernel.api.arguments import is_plain_function
from fabric_kernel.api.asynchronous import held
from fabric_kernel.api.sandboxes import Log
from fabric_kernel.config.log import log_loop_error
from fabric_kernel.sandbox.daemons import DaemonThreads, loop_for_a_thread
from fabric_kernel.sandbox.tasks import Tasks

T = TypeVar("T")
_EXIT_SECONDS = 10.0
# Windows acts on Ctrl-C only between waits.
_SIGNAL_CHECK_SECONDS = 0.2
_starting = threading.Lock()


@functools.cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """A forked child has no threads, so it gets a loop of its own."""
    loop = loop_for_a_thread()
    loop.set_default_executor(DaemonThreads())  # Other threads may go on after the main one has ended.
    loop.set_exception_handler(log_loop_error)
    threading.Thread(target=loop.run_forever, name="fabric", daemon=True).start()
    atexit.register(_at_exit, loop, process)
    return loop


def _at_exit(loop: asyncio.AbstractEventLoop, process: int) -> None:
    """Stop the sandboxes that end with this process. Their watchdogs would too, but later."""

    async def stop_all() -> None:
        ours = [each for (its, _), each in held.items() if its is loop and not each.sandbox.is_kept]
        tasks = Tasks(Log())
        if stopping := [tasks.start(each.__aexit__(), f"Stopping sandbox {each.id}") for each in ours]:
            await asyncio.wait(stopping, timeout=_EXIT_SECONDS)

    if os.getpid() == process:
        asyncio.run_coroutine_threadsafe(stop_all(), loop).result()


class Call:
    """One blocking call. Callbacks run in the caller's thread, so they may print or use the sandbox."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()

    def relay(self, callback: Callable[[T], object] | None) -> Callable[[T], object] | None:
        if callback is None or not is_plain_function(callback):
            return callback  # The method refuses it by name.
        return lambda value: self._events.put(functools.partial(callback, value))

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Ctrl-C, or an exception in a callback, cancels the work and is raised once that has cleaned up."""
        with _starting:
            loop = _loop_of(os.getpid())
        tasks: list[asyncio.Task[T]] = []
        ended = threading.Event()

        def on_end(_: object) -> None:
            ended.set()
            self._events.put(None)

        def start() -> None:
            tasks.append(loop.create_task(work))
            tasks[0].add_done_callback(on_end)

        loop.call_soon_threadsafe(start)
        try:
            while callback := self._next_event():
                callback()
        except BaseException:
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            ended.wait()
            raise
        return tasks[0].result()

    def _next_event(self) -> Callable[[], object] | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._events.get(timeout=_SIGNAL_CHECK_SECONDS)


def wait(work: Coroutine[Any, Any, T]) -> T:
    return Call().wait(work)
