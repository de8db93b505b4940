"""Holds back output that points to a file, until the file is home: a browser asks for it only once."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable

from fabric_kernel.errors import FabricError
from fabric_kernel.sandbox.messages import Message
from fabric_kernel.sandbox.tasks import Tasks

_DISPLAYS = ("display_data", "execute_result", "update_display_data")
# In JSON, an attribute of HTML or an image of Markdown whose address has no scheme.
_RELATIVE_ADDRESS = re.compile(
    rb"""(?:\b(?:src|href|data)=\\?["']|!\[[^\]]{0,200}\]\()(?![\w+.-]+:|//|[#\\"'])"""
)
# A page that is larger embeds its data.
_MAX_SEARCHED = 1 << 16
_MAX_SECONDS, _MAX_HELD_BYTES = 10.0, 16 << 20


def points_to_a_file(message: Message) -> bool:
    is_display = message.kind in _DISPLAYS and len(message.content) <= _MAX_SEARCHED
    return is_display and _RELATIVE_ADDRESS.search(message.content) is not None


class ShownFiles:
    """Keeps the order of all that comes from a kernel."""

    def __init__(self, bring_home: Callable[[], Awaitable[None]], tasks: Tasks) -> None:
        self._bring_home, self._tasks = bring_home, tasks
        self._held: list[Callable[[], None]] = []
        self._held_bytes = 0
        self._fetching: asyncio.Task[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._needs_another_fetch = False

    def deliver(self, delivery: Callable[[], None], size: int, *, after_files: bool = False) -> None:
        if not (self._held or after_files):
            delivery()
            return
        if not self._held:
            self._deadline = asyncio.get_running_loop().call_later(_MAX_SECONDS, self.release)
        self._held.append(delivery)
        self._held_bytes += size
        self._needs_another_fetch |= after_files
        if self._held_bytes > _MAX_HELD_BYTES:
            self.release()
        elif self._fetching is None:
            self._fetching = self._tasks.start(self._fetch(), "Bringing home the files that output shows")

    def release(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        held, self._held, self._held_bytes = self._held, [], 0
        for delivery in held:
            delivery()

    async def _fetch(self) -> None:
        try:
            while self._needs_another_fetch:
                self._needs_another_fetch = False
                with contextlib.suppress(FabricError):  # The sync that follows the cell reports it.
                    await self._bring_home()
        finally:
            self._fetching = None
            self.release()
