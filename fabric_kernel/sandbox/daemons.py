"""An executor that neither holds up the interpreter's exit nor refuses work once that has begun."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonThreads(ThreadPoolExecutor):
    def submit(self, work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work(*arguments, **keywords))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


def loop_for_a_thread() -> asyncio.AbstractEventLoop:
    """One that can start processes, which the kind that ipykernel chooses on Windows can't."""
    if sys.platform == "win32":
        # Made on the main thread, it would take over that thread's wake-up by signals.
        return DaemonThreads().submit(asyncio.ProactorEventLoop).result()
    return asyncio.new_event_loop()
