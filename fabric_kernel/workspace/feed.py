"""Hears from the agent which paths have changed in the sandbox."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from typing import Any

from fabric_kernel.common.files.rules import Rules
from fabric_kernel.common.files.stamps import Stamp, malformed, parse_stamp
from fabric_kernel.common.files.tree import check_path
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.errors import FabricError, TransferError
from fabric_kernel.link import Link
from fabric_kernel.workspace.failures import explained

SYNC_HAS_ENDED = "The workspace is no longer kept level with this sandbox."
_MAX_PENDING = 1_000_000


class Feed:
    def __init__(self, link: Link, rules: Rules, on_news: Callable[[], None]) -> None:
        self.name = os.urandom(6).hex()
        self.pending: dict[str, Stamp | None] = {}
        """What the agent last said of each path that has not been dealt with."""
        self.failure: FabricError | None = None
        self._on_news = on_news
        self._channel = link.channel(files_requests.watch, name=self.name, rules=rules.arguments)
        self._asked = self._answered = 0
        self._heard = asyncio.Event()
        self._busy = self._owes_word = False
        self._task = asyncio.create_task(self._listen())

    def cell_began(self) -> None:
        self._owes_word = False

    def cell_ended(self) -> None:
        """Files that were held back as half-written may now come. This costs nothing if there are none."""
        self._owes_word = not self._busy
        if self._busy:
            self._busy = False
            self._channel.send_nowait(b"{}")

    def ask_for_scan(self) -> None:
        self._asked += 1
        self._busy = False
        self._channel.send_nowait(b'{"scan": %d}' % self._asked)

    async def scanned(self) -> None:
        """Wait until `pending` holds all that had changed when a scan was last asked for."""
        wanted = self._asked
        while self._answered < wanted:
            if self.failure:
                raise self.failure
            self._heard.clear()
            await self._heard.wait()

    def close(self) -> None:
        self.failure = self.failure or TransferError(SYNC_HAS_ENDED)
        self._heard.set()
        self._task.cancel()
        self._channel.close()

    async def _listen(self) -> None:
        try:
            with explained():
                while (news := await self._channel.receive_json()) is not None:
                    self._take(news)
                    self._heard.set()
        except FabricError as error:
            self.failure = error
        self.close()

    def _take(self, news: Any) -> None:
        try:
            for path, stamp in news.get("changes", ()):
                self.pending[check_path(path)] = parse_stamp(stamp)
            self._answered = max(self._answered, int(news.get("scanned", 0)))
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise malformed("a list of changes") from None
        if len(self.pending) > _MAX_PENDING:
            raise TransferError("Cells wrote over a million files in the workspace. Keep those outside it.")
        if news.get("busy"):
            self._busy = True
            if self._owes_word:
                self.cell_ended()
        if self.pending:
            self._on_news()
