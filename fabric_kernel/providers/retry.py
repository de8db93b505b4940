"""Backoff for faults that may pass."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from fabric_kernel.errors import TransientError

T = TypeVar("T")

DELAYS = (0.2, 0.5, 1.0, 2.0)


async def with_retries(attempt: Callable[[], Awaitable[T]], delays: Sequence[float] = DELAYS) -> T:
    """Call `attempt` again after each `TransientError`, once per delay."""
    for delay in delays:
        try:
            return await attempt()
        except TransientError:
            await asyncio.sleep(delay)
    return await attempt()
