"""Fabric's event loop in a thread of its own, and the way between that and the shell's thread."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import queue
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from fabric_kernel.config.log import log_loop_error
from fabric_kernel.errors import FabricError, UsageError
from fabric_kernel.extension.imports import ImportGuard
from fabric_kernel.sandbox.daemons import loop_for_a_thread

T = TypeVar("T")
Job = Callable[[], None]

# Windows runs a signal's handler only between waits.
_SIGNAL_CHECK_SECONDS = 0.2


class Bridge:
    def __init__(self, guard: ImportGuard) -> None:
        self.loop = loop_for_a_thread()
        self.on_interrupt: Callable[[], bool] = lambda: False
        """Runs on the loop. Unless it returns True, the work that the shell waits for is cancelled."""
        self._guard = guard
        self._jobs: queue.SimpleQueue[Job | None] | None = None
        self._task: asyncio.Task[Any] | None = None
        self._may_raise = False
        self._one_waiter = threading.RLock()
        self.loop.set_exception_handler(log_loop_error)
        self.loop.set_default_executor(ThreadPoolExecutor(None, "fabric", guard.guard_this_thread))
        self._thread = threading.Thread(target=self._run, name="fabric", daemon=True)
        self._thread.start()

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """From the shell: run `work` on the loop, and do its jobs meanwhile.

        An interrupt cancels it, and is raised as `KeyboardInterrupt` once it has cleaned up.
        """
        jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        outcome: Future[T] = Future()
        with self._one_waiter, self._catching_interrupts(), self._guard.switched(on=True):
            self.call_soon(lambda: self._begin(work, jobs, outcome))
            while True:
                try:
                    job = jobs.get(timeout=_SIGNAL_CHECK_SECONDS)
                except queue.Empty:
                    continue
                if job is None:
                    return outcome.result()
                job()

    def call_soon(self, function: Callable[[], object]) -> None:
        """From any thread. It does not inherit the caller's context, which names the running cell."""
        self.loop.call_soon_threadsafe(function, context=contextvars.Context())

    def post(self, job: Job) -> None:
        """From the loop: do this on the shell's thread if it is waiting, else here and now."""
        if self._jobs:
            self._jobs.put(job)
        else:
            job()

    async def in_shell(self, function: Callable[[], T]) -> T:
        """From the loop: call this on the shell's thread, where an interrupt can stop it."""
        if self._jobs is None:
            raise UsageError("The host's variables can be reached only while a %fabric command runs.")
        outcome: Future[T] = Future()
        self._jobs.put(lambda: self._do(function, outcome))
        return await asyncio.wrap_future(outcome)

    def close(self) -> None:
        self.call_soon(self.loop.stop)
        self._thread.join()

    def _run(self) -> None:
        self._guard.guard_this_thread()
        asyncio.set_event_loop(self.loop)
        with contextlib.closing(self.loop):
            self.loop.run_forever()
            if tasks := asyncio.all_tasks(self.loop):
                for task in tasks:
                    task.cancel()
                self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))

    def _begin(
        self, work: Coroutine[Any, Any, T], jobs: queue.SimpleQueue[Job | None], outcome: Future[T]
    ) -> None:
        outer = self._jobs, self._task

        def end(task: asyncio.Task[T]) -> None:
            self._jobs, self._task = outer
            if error := KeyboardInterrupt() if task.cancelled() else task.exception():
                outcome.set_exception(error)
            else:
                outcome.set_result(task.result())
            jobs.put(None)

        self._jobs, self._task = jobs, self.loop.create_task(work)
        self._task.add_done_callback(end)

    def _do(self, function: Callable[[], T], outcome: Future[T]) -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        try:
            try:
                self._may_raise = True
                value = function()
            finally:
                self._may_raise = False
        except KeyboardInterrupt:
            self.call_soon(self._interrupt)
            outcome.set_exception(InterruptedError())
        except SystemExit:
            outcome.set_exception(FabricError("Some variable's own code called exit(). Delete it."))
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(value)

    def _interrupt(self) -> None:
        if self._task and not self.on_interrupt():
            self._task.cancel()

    @contextlib.contextmanager
    def _catching_interrupts(self) -> Iterator[None]:
        def on_signal(*_: object) -> None:
            if self._may_raise:
                self._may_raise = False
                raise KeyboardInterrupt
            self.call_soon(self._interrupt)

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        usual = signal.signal(signal.SIGINT, on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)
