"""Keeps a remote sandbox's copy of the workspace level with the host's folder."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from fabric_kernel.common.files.rules import Rules
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.config.target import DataLink
from fabric_kernel.errors import ConfigError, FabricError, SandboxError, TransferError
from fabric_kernel.link import Link
from fabric_kernel.reporter import Reporter
from fabric_kernel.workspace.copy import Copy
from fabric_kernel.workspace.failures import explained
from fabric_kernel.workspace.feed import SYNC_HAS_ENDED, Feed
from fabric_kernel.workspace.inbound import Inbound, Pending
from fabric_kernel.workspace.ledger import Ledger, Synced
from fabric_kernel.workspace.outbound import Outbound
from fabric_kernel.workspace.reports import Copied, SyncReport
from fabric_kernel.workspace.workspace import Workspace


class _Watchers(NamedTuple):
    """Both sides' watchers, which hold for one version of `.fabricignore`."""

    version: tuple[int, ...]
    rules: Rules
    outbound: Outbound
    feed: Feed


class RemoteCopy(Copy):
    """One transfer runs at a time. Whatever the user waits for cuts short a pull in the background."""

    def __init__(
        self,
        workspace: Workspace,
        link: Link,
        reporter: Reporter,
        state_folder: Path,
        links: tuple[DataLink, ...],
    ) -> None:
        super().__init__(workspace, link, reporter)
        self._links = links
        self._ledger = Ledger(state_folder)
        self._inbound = Inbound(workspace, link, self._ledger)
        self._watchers: _Watchers | None = None
        self._turn = asyncio.Lock()
        self._examining = asyncio.Lock()
        self._pulling: asyncio.Task[None] | None = None
        self._news = False
        self._sending_failed = False
        self._closed = False

    async def start(self) -> int:
        report = SyncReport()
        with explained():
            async with self._foreground():
                resumed = bool(self._ledger.synced)
                if self._links:
                    await self.link.call(
                        files_requests.link, links=[(one.path, one.destination) for one in self._links]
                    )
                watchers = await self._current()
                try:
                    await self._push(watchers, report)
                except (TransferError, SandboxError) as error:
                    # A sandbox that is resumed may hold work, which must be able to come home.
                    if not resumed:
                        raise
                    self._tell(error)
        return report.bytes

    async def before_cell(self) -> None:
        await self._catch_up()
        if self._watchers:
            self._watchers.feed.cell_began()

    def after_cell(self) -> None:
        if self._watchers:
            self._watchers.feed.cell_ended()

    async def sync(self) -> SyncReport:
        report = SyncReport()
        with explained():
            async with self._foreground():
                await self._sync_once(report)
                if report.conflicts:  # Each side has yet to get the other's conflict copies.
                    await self._sync_once(report)
        return report

    async def close(self) -> None:
        self._closed = True
        await self._stop_pulling()
        async with self._turn:
            self._drop_watchers()
        await asyncio.to_thread(self.workspace.authorship.save)

    async def _catch_up(self) -> None:
        watchers = self._watchers
        if self._closed or watchers is None:
            return
        unchanged = watchers.version == self.workspace.rules_version() and not watchers.feed.failure
        if unchanged and not self._examining.locked() and watchers.outbound.quiet():
            return
        try:
            with explained():
                # Most such changes are those of files that came home, and no reason to stop the rest.
                if unchanged and not await self._edits(watchers):
                    return
                async with self._foreground():
                    await self._push(await self._current(), SyncReport())
        except (TransferError, SandboxError) as error:
            # The next cell must run, for it may be the one that frees the disk.
            if not self._sending_failed:
                self._sending_failed = True
                raise
            self._tell(error)

    @contextlib.asynccontextmanager
    async def _by_hand(self, writes: bool) -> AsyncIterator[Copied]:
        await self._catch_up()
        copied: Copied = {}
        async with self._foreground():
            try:
                yield copied
            finally:
                self._note(copied)
                self.after_cell()

    def _note(self, copied: Copied) -> None:
        synced: dict[str, Synced | None] = {}
        for path, (theirs, ours, original) in copied.items():
            if ours and self._watchers and self._watchers.rules.returns(path, theirs.is_folder):
                synced[path] = Synced(ours, theirs)
                self.workspace.carry(self._watchers.rules, path, theirs.is_folder)
            else:
                self._inbound.postpone(path, theirs, original)
        self._ledger.update(synced)

    @contextlib.asynccontextmanager
    async def _foreground(self) -> AsyncIterator[None]:
        await self._stop_pulling()
        try:
            async with self._turn:
                await in_thread(self._ledger.refresh)
                yield
        finally:
            self._on_news()

    async def _current(self) -> _Watchers:
        version, old = self.workspace.rules_version(), self._watchers
        if self._closed:
            raise TransferError(SYNC_HAS_ENDED)
        if old and old.version == version and not old.feed.failure:
            return old
        rules = self.workspace.rules(self._links)
        async with self._examining:
            self._drop_watchers()
            for path, last_synced in self._ledger.synced.items():
                self.workspace.carry(rules, path, last_synced.host.is_folder)
            outbound = Outbound(self.workspace, self.link, self._ledger, rules)
            feed = Feed(self.link, rules, self._on_news)
            self._watchers = _Watchers(version, rules, outbound, feed)
        # A new watch lists all that is there. What it leaves out may have been deleted.
        # What went along with the agent, as when the machine's disk was cleared, no cell has deleted.
        if not self.link.revived:
            feed.pending.update(dict.fromkeys(self._ledger.synced))
        feed.ask_for_scan()
        return self._watchers

    def _drop_watchers(self) -> None:
        if self._watchers:
            self._watchers.feed.close()
            self._watchers.outbound.close()
            self._watchers = None

    async def _edits(self, watchers: _Watchers) -> Pending:
        async with self._examining:
            return await in_thread(watchers.outbound.edits) if watchers is self._watchers else {}

    async def _push(self, watchers: _Watchers, report: SyncReport) -> bool:
        edits = await self._edits(watchers)
        try:
            watchers.outbound.check_limits(edits)
        except TransferError:
            # The files that the sandbox has stay current all the same.
            if known := {path: stamp for path, stamp in edits.items() if path in self._ledger.synced}:
                await watchers.outbound.push(known, watchers.feed, report)
            raise
        if edits:
            await watchers.outbound.push(edits, watchers.feed, report)
        self.workspace.notices.credentials(watchers.rules)
        self._sending_failed = False
        return bool(edits)

    async def _sync_once(self, report: SyncReport) -> None:
        try:
            watchers = await self._current()
            watchers.outbound.suspect_everything()
            watchers.feed.ask_for_scan()  # Both sides scan at once.
            pushed = await self._push(watchers, report)
        except (ConfigError, TransferError, SandboxError) as error:
            self._sending_failed = not isinstance(error, ConfigError)
            await self._pull_everything(report, rescan=True)
            raise
        await self._pull_everything(report, rescan=pushed)

    async def _pull_everything(self, report: SyncReport, rescan: bool) -> None:
        if watchers := self._watchers:
            if rescan:
                watchers.feed.ask_for_scan()
            await watchers.feed.scanned()
            await self._pull(watchers, report, everything=True)

    async def _pull(self, watchers: _Watchers, report: SyncReport, everything: bool) -> None:
        try:
            await self._inbound.pull(watchers.rules, watchers.feed.pending, report, everything)
        finally:
            watchers.outbound.suspect(report.conflicts)

    def _on_news(self) -> None:
        self._news = True
        idle = not (self._pulling or self._turn.locked() or self._closed)
        if idle and self._watchers and self._watchers.feed.pending:
            self._pulling = asyncio.create_task(self._pull_in_background())

    async def _pull_in_background(self) -> None:
        try:
            async with self._turn:
                with explained():
                    while self._news and (watchers := self._watchers):
                        await watchers.feed.scanned()
                        self._news = False
                        await in_thread(self._ledger.refresh)
                        await self._pull(watchers, SyncReport(), everything=False)
        except FabricError as error:
            if not self.link.failure:
                self.workspace.notices.once(f"Files from the sandbox did not come home. {error}")
        finally:
            self._pulling = None

    async def _stop_pulling(self) -> None:
        while task := self._pulling:
            task.cancel()
            await asyncio.wait([task])
            if self._pulling is task:
                self._pulling = None

    def _tell(self, error: FabricError) -> None:
        self.workspace.notices.once(f"Some edits have not reached the sandbox. {error}")
