"""The time by which leases, limits, idle stops and autosaves go. A test passes a session its own clock."""

from __future__ import annotations

import asyncio
import time


class Clock:
    def now(self) -> float:
        """Unix time, which goes on while a laptop sleeps, as bills and leases do."""
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
