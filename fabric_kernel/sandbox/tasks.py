"""Ways to run tasks such that none is left behind, and none fails unseen."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Coroutine
from typing import Any, TypeVar

from fabric_kernel.config.log import explain, log
from fabric_kernel.errors import FabricError
from fabric_kernel.reporter import Reporter

T = TypeVar("T")


class Tasks:
    """Owns tasks that nobody awaits. Unlike in a `TaskGroup`, one that fails does not cancel the others."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        """If `work` raises, the user is told "`name` failed", and an unexpected exception is logged."""
        task = asyncio.create_task(work, name=name)
        self._running.add(task)
        task.add_done_callback(functools.partial(self._finish, name))
        return task

    async def wait(self) -> None:
        """Until all have ended. Cancelling the wait leaves them running."""
        while self._running:
            await asyncio.wait(self._running)

    def _finish(self, name: str, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._reporter.warn(f"{name} failed. {explain(error)}")


async def together(*jobs: Coroutine[Any, Any, Any]) -> list[Any]:
    """Their results. The first failure cancels the rest, and is raised once they have cleaned up."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def cancel(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancel these and wait for their clean-up. No error is raised, but unexpected ones are logged."""
    live = [task for task in tasks if task]
    for task in live:
        if not task.cancelling():
            task.cancel()
    for outcome in await asyncio.gather(*live, return_exceptions=True):
        if isinstance(outcome, Exception) and not isinstance(outcome, FabricError | OSError):
            log.error("A task failed", exc_info=outcome)
