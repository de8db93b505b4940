import asyncio
import contextlib

import pytest

from fabric_kernel.errors import TransientError
from fabric_kernel.providers import with_retries
from fabric_kernel.providers.retry import DELAYS, RATE_LIMIT_SECONDS, RateLimitError


async def waits_after(error, monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    async def fail():
        raise error

    monkeypatch.setattr(asyncio, "sleep", sleep)
    with pytest.raises(TransientError):
        await with_retries(fail)
    return waits


async def test_two_callers_do_not_retry_in_step(monkeypatch):
    first, second = [await waits_after(TransientError(), monkeypatch) for _ in range(2)]
    assert len(first) == len(second) == len(DELAYS)
    assert not set(first) & set(second)


async def test_a_rate_limit_is_waited_out_for_as_long_as_it_says_but_not_for_ever(monkeypatch):
    refusal = RateLimitError()
    refusal.retry_after = 5
    waits = await waits_after(refusal, monkeypatch)
    assert min(waits) > 5 and 60 < sum(waits) <= RATE_LIMIT_SECONDS
    refusal.retry_after = 3600
    assert not await waits_after(refusal, monkeypatch)


@pytest.mark.parametrize("error", [None, TransientError()])
async def test_a_cancellation_that_a_call_swallows_still_ends_the_caller(error):
    called = asyncio.Event()

    async def stubborn():
        assert not called.is_set()
        called.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        if error:
            raise error

    calling = asyncio.create_task(with_retries(stubborn))
    await called.wait()
    calling.cancel()
    with pytest.raises(asyncio.CancelledError):
        await calling
