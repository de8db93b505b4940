"""Backoff for faults that may pass."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from fabric_kernel.config.log import log
from fabric_kernel.errors import TransientError

T = TypeVar("T")

DELAYS = (0.2, 0.5, 1.0, 2.0)
RATE_LIMIT_SECONDS = 90.0
"""The longest total wait for a rate limit. A batch of sandboxes may be let in one a second."""

_WIDEST_SPREAD = 8.0
# A generator of its own: the API runs in the user's process, where `random` may be seeded, alike in many.
_random = random.SystemRandom()


class RateLimitError(TransientError):
    """The service asks for fewer calls. `retry_after` is the seconds that it named, if any."""

    retry_after = 0.0


async def _keeping_cancellation(attempt: Callable[[], Awaitable[T]]) -> T:
    """An SDK may answer a cancellation with a result or an error, and a loop around it would go on."""
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    try:
        return await attempt()
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError


async def with_retries(attempt: Callable[[], Awaitable[T]], delays: Sequence[float] = DELAYS) -> T:
    """Call `attempt` again after each `TransientError`, once per delay, and longer for a rate limit.

    Each wait is partly random, so that callers who failed together don't return together.
    """
    remaining, spread, patience = list(delays), 1.0, RATE_LIMIT_SECONDS if delays else 0.0
    while True:
        try:
            return await _keeping_cancellation(attempt)
        except RateLimitError as error:
            wait = error.retry_after + _random.uniform(0.1, spread)
            spread, patience = min(2 * spread, _WIDEST_SPREAD), patience - wait
            if patience < 0:
                raise
        except TransientError:
            if not remaining:
                raise
            wait = remaining.pop(0) * _random.uniform(0.75, 1.25)
        log.debug("Trying a provider's call again in %.1f s", wait)
        await asyncio.sleep(wait)
