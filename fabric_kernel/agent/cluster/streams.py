"""One of Dask's connections on a channel. The host passes its messages, unread, to another sandbox's.

The far end says how much it has taken. So however many connections there are, and however slow their
readers, the host holds little more than `_BUDGET` of each sandbox's data.
"""

from __future__ import annotations

import asyncio
import contextlib

from fabric_kernel.common.loopback import PIECE
from fabric_kernel.common.wire.channel import Channel

_DATA, _RECEIPT = b"d", b"r"
_BUDGET = 3 << 20
_ALLOWANCE = 32 << 10
"""What each connection may have on its way beside the budget, so that no transfer holds up a heartbeat."""


class Budget:
    """The bytes that one sandbox has on their way."""

    def __init__(self) -> None:
        self._on_the_way: dict[Channel, int] = {}
        self._used = 0
        self._freed = asyncio.Event()

    async def room(self, channel: Channel) -> int:
        """Wait until this connection may send, and return how much."""
        while (room := max(_BUDGET - self._used, _ALLOWANCE - self._on_the_way.get(channel, 0))) <= 0:
            self._freed.clear()
            await self._freed.wait()
        return room

    def change(self, channel: Channel, amount: int) -> None:
        before = self._on_the_way.get(channel, 0)
        self._on_the_way[channel] = before + amount
        self._used += max(before + amount, _ALLOWANCE) - max(before, _ALLOWANCE)
        if amount < 0:
            self._freed.set()

    def forget(self, channel: Channel) -> None:
        self.change(channel, -self._on_the_way.get(channel, 0))
        del self._on_the_way[channel]


async def carry_stream(
    channel: Channel, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, budget: Budget
) -> None:
    """Until either end closes. Dask never closes one direction alone."""

    async def outward() -> None:
        while data := memoryview(await reader.read(PIECE - len(_DATA))):
            while data:
                piece = data[: await budget.room(channel)]
                budget.change(channel, len(piece))
                channel.send_nowait(_DATA + piece)
                data = data[len(piece) :]

    async def inward() -> None:
        taken = 0
        async for message in channel:
            if message[:1] == _RECEIPT:
                budget.change(channel, -int(message[1:]))
                continue
            writer.write(message[1:])
            await writer.drain()
            if (taken := taken + len(message) - 1) >= _ALLOWANCE // 2:
                channel.send_nowait(b"%b%d" % (_RECEIPT, taken))
                taken = 0

    directions = [asyncio.ensure_future(outward()), asyncio.ensure_future(inward())]
    try:
        with contextlib.suppress(ConnectionError):
            await next(asyncio.as_completed(directions))
    finally:
        writer.close()
        for direction in directions:
            direction.cancel()
        budget.forget(channel)
        await asyncio.gather(*directions, return_exceptions=True)
