"""Running several things at once, so that none is left behind."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any


async def together(*jobs: Coroutine[Any, Any, Any]) -> list[Any]:
    """Their results. The first failure cancels the rest, and is raised once they have cleaned up."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def cancel(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancel these and wait for their clean-up, dropping their errors."""
    live = [task for task in tasks if task]
    for task in live:
        if not task.cancelling():
            task.cancel()
    await asyncio.gather(*live, return_exceptions=True)
