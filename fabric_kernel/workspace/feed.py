"""Hears from the agent which paths have changed in the sandbox, and what changed them."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Callable

from fabric_kernel.common.files.rules import Rules
from fabric_kernel.common.files.stamps import Stamp, parse_stamp
from fabric_kernel.common.files.tree import check_path
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.common.requests.files import Cause, News, WatchOrder
from fabric_kernel.errors import FabricError, TransferError
from fabric_kernel.link import Link
from fabric_kernel.link.answers import checked
from fabric_kernel.workspace.failures import explained

SYNC_HAS_ENDED = "The workspace is no longer synced with this sandbox."
_MAX_PENDING = 1_000_000

Pending = dict[str, Stamp | None]
"""By path, its stamp, or None if it is gone."""


class Feed:
    def __init__(self, link: Link, rules: Rules, on_news: Callable[[], None]) -> None:
        self.name = os.urandom(6).hex()
        self.pending: Pending = {}
        """What the agent last said of each path that has not been dealt with."""
        self.causes: dict[str, Cause] = {}
        self.new_folder: str | None = None
        """The identity of the machine's folder, from when the agent gives it until the ledger has it."""
        self.has_losses = False
        """Paths may have vanished there that no cell deleted."""
        self.has_run_cells = False
        self.failure: FabricError | None = None
        self._unlisted: Cause = "other"
        self._link, self._on_news = link, on_news
        self._channel = link.channel(files_requests.watch, name=self.name, rules=rules.arguments)
        self._asked = self._answered = 0
        self._heard = asyncio.Event()
        self._task = asyncio.create_task(self._listen())

    def cause(self, path: str) -> Cause:
        return self.causes.get(path, self._unlisted)

    def settle(self, path: str) -> None:
        """Take a path that has been dealt with out of `pending`."""
        self.pending.pop(path, None)
        self.causes.pop(path, None)

    def set_in_cell(self, in_cell: bool) -> None:
        """The agent blames changes on a cell only while one runs, and reports them all as it ends."""
        self.has_run_cells |= in_cell
        self._order({"cell": in_cell})

    def ask_for_look(self, *, scan: bool) -> None:
        self._asked += 1
        self._order({"look": self._asked, "scan": True} if scan else {"look": self._asked})

    async def looked(self) -> None:
        """Wait until `pending` holds all that had changed when a look was last asked for."""
        wanted = self._asked
        while self._answered < wanted:
            if self.failure:
                raise self.failure
            self._heard.clear()
            await self._heard.wait()

    async def ask_about_unlisted(self, last_known: Callable[[str], Stamp | None]) -> None:
        """Learn which of the paths that vanished while no host watched were deleted on purpose."""
        unlisted = (path for path, stamp in self.pending.items() if not (stamp or path in self.causes))
        if stamps := {path: stamp for path in unlisted if (stamp := last_known(path))}:
            meant = await self._link.call(files_requests.removed_on_purpose, paths=stamps)
            self.causes |= {path: "cell" for path in meant if path in stamps and path not in self.causes}

    def close(self) -> None:
        self.failure = self.failure or TransferError(SYNC_HAS_ENDED)
        self._heard.set()
        self._task.cancel()
        self._channel.close()

    def _order(self, order: WatchOrder) -> None:
        self._channel.send_nowait(json.dumps(order).encode())

    async def _listen(self) -> None:
        try:
            with explained():
                while (news := await self._channel.receive_json()) is not None:
                    self._take(checked(news, News))
                    self._heard.set()
        except FabricError as error:
            self.failure = error
        self.close()

    def _take(self, news: News) -> None:
        if "folder" in news:
            self.new_folder, self._unlisted = news["folder"][:100], news.get("unlisted", "other")
            self.has_losses = True
        for path, stamp, cause in news.get("changes", ()):
            self.pending[check_path(path)], self.causes[path] = parse_stamp(stamp), cause
            self.has_losses |= stamp is None and cause != "cell"
        self._answered = max(self._answered, news.get("looked", 0))
        if len(self.pending) > _MAX_PENDING:
            raise TransferError("Cells wrote over a million files in the workspace. Keep those outside it.")
        if self.pending:
            self._on_news()
