"""A clock that stands still until the test moves it."""

import asyncio
import time

from fabric_kernel.sandbox.clock import Clock


class ManualClock(Clock):
    def __init__(self):
        self._now, self._sleepers = time.time(), []

    def now(self):
        return self._now

    async def sleep(self, seconds):
        self._sleepers.append((self._now + seconds, woken := asyncio.get_running_loop().create_future()))
        await woken

    def advance(self, seconds):
        self._now += seconds
        due = [woken for moment, woken in self._sleepers if moment <= self._now and not woken.done()]
        self._sleepers = [each for each in self._sleepers if each[0] > self._now]
        for woken in due:
            woken.set_result(None)

    async def run_until(self, condition, step=5.0):
        """Let time pass in steps, between which real work can go on."""
        async with asyncio.timeout(30):
            while not condition():
                self.advance(step)
                await asyncio.sleep(0.01)
