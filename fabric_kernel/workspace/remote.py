"""Keeps the project's folder on a remote machine in sync with the host's."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from fabric_kernel.common.files.rules import IGNORED, Rules, is_notebook
from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.config.log import log
from fabric_kernel.config.target import DataLink
from fabric_kernel.errors import ConfigError, FabricError, SandboxError, TransferError
from fabric_kernel.link import Link
from fabric_kernel.reporter import Reporter
from fabric_kernel.stopwatch import timing
from fabric_kernel.workspace import found_files, usage
from fabric_kernel.workspace.authorship import look
from fabric_kernel.workspace.conflicts import retire_old_copies
from fabric_kernel.workspace.copy import Copy, Missing
from fabric_kernel.workspace.deletions import absence_at_home
from fabric_kernel.workspace.failures import explained
from fabric_kernel.workspace.feed import SYNC_HAS_ENDED, Feed, Pending
from fabric_kernel.workspace.inbound import Inbound
from fabric_kernel.workspace.ledger import Ledger, Synced
from fabric_kernel.workspace.outbound import Outbound
from fabric_kernel.workspace.reports import Copied, SyncReport
from fabric_kernel.workspace.workspace import Workspace


class _Watchers(NamedTuple):
    """Both sides' watchers, which hold for one version of `.fabricignore` and one folder on the host."""

    version: tuple[int, ...]
    rules: Rules
    outbound: Outbound
    feed: Feed
    inbound: Inbound


class RemoteCopy(Copy):
    """One transfer runs at a time. Whatever the user waits for cuts short a pull in the background."""

    def __init__(
        self,
        workspace: Workspace,
        link: Link,
        reporter: Reporter,
        state_folder: Path,
        links: tuple[DataLink, ...],
        is_chosen: bool,
    ) -> None:
        super().__init__(workspace, link, reporter)
        self._links, self._is_chosen = links, is_chosen
        self._ledger = Ledger(state_folder)
        self._watchers: _Watchers | None = None
        self._turn = asyncio.Lock()
        self._examining = asyncio.Lock()
        self._pulling: asyncio.Task[None] | None = None
        self._news = self._in_cell = self._has_sent = self._sending_failed = self._closed = False

    @timing("files")
    async def start(self, *, resumed: bool = False) -> int:
        report = SyncReport()
        with explained():
            async with self._foreground():
                if self._links:
                    await self._make_links()
                try:
                    if not resumed:  # The user works in this very folder, so it is not about to come back.
                        resumed = not await self._accept_absence("fetch", of_mounts=False)
                        await self._drop_ignored()
                    await self._push(await self._current(), report)
                except (ConfigError, TransferError, SandboxError) as error:
                    # A sandbox that is resumed may hold work, which must be able to come home.
                    if not resumed:
                        raise
                    self._tell(error)
                    await self._current(default_rules=True)
                await self._note_usage()
        return report.bytes

    async def before_cell(self, code: str = "") -> None:
        await self.workspace.carry_notebooks(code)
        await self._catch_up()
        self._set_in_cell(True)

    def after_cell(self) -> None:
        self._set_in_cell(False)

    @timing("files")
    async def sync(self, missing: Missing | None = None, *, leaving: bool = False) -> SyncReport:
        report = SyncReport()
        with explained():
            async with self._foreground():
                if missing:
                    await self._accept_absence(missing)
                try:
                    await self._sync_once(report, leaving)
                    if report.conflicts:  # Each side has yet to get the other's conflict copies.
                        await self._sync_once(report, leaving)
                finally:
                    await self._note_usage()
        return report

    async def bring_home_now(self) -> None:
        if (watchers := self._watchers) and not watchers.feed.failure:
            with explained():
                async with self._foreground():
                    watchers.feed.ask_for_look(scan=False)
                    await self._pull(watchers, SyncReport(), everything=False)

    async def not_at_home(self) -> dict[str, Stamp]:
        rules = self.workspace.rules(self._links, with_ignore_file=False)
        with explained():
            async with self._foreground():
                feed = Feed(self.link, rules, lambda: None)
                try:
                    feed.ask_for_look(scan=True)
                    await feed.looked()
                finally:
                    feed.close()
        changed = {path: s for path, s in feed.pending.items() if s and s != self._ledger.sandbox(path)}
        return {path: s for path, s in changed.items() if not (s.is_folder and rules.returns(path, True))}

    async def close(self) -> None:
        self._closed = True
        await self._stop_pulling()
        async with self._turn:
            if self._watchers:
                self._watchers.feed.close()
                self._watchers.outbound.close()
                self._watchers = None
        await asyncio.to_thread(self.workspace.authorship.save)

    async def _catch_up(self) -> None:
        watchers = self._watchers
        if self._closed or watchers is None:
            return
        usual = watchers.version == self.workspace.version() and not watchers.feed.failure
        usual = usual and not watchers.feed.has_losses and not watchers.outbound.waiting
        if usual and not self._examining.locked() and watchers.outbound.quiet():
            return
        try:
            with explained():
                # Most such changes are those of files that came home, and no reason to stop the rest.
                if usual and not self._ledger.is_behind() and not await self._edits(watchers):
                    return
                async with self._foreground():
                    await self._push(await self._current(), SyncReport())
        except (TransferError, SandboxError) as error:
            # The next cell must run, for it may be the one that frees the disk.
            if not self._sending_failed:
                self._sending_failed = True
                raise
            self._tell(error)

    def _set_in_cell(self, in_cell: bool) -> None:
        self._in_cell = in_cell
        if self._watchers:
            self._watchers.feed.set_in_cell(in_cell)

    @contextlib.asynccontextmanager
    async def _by_hand(self, writes: bool) -> AsyncIterator[Copied]:
        await self._catch_up()
        copied: Copied = {}
        async with self._foreground():
            if as_cell := writes and not self._in_cell:
                self._set_in_cell(True)
            try:
                yield copied
            finally:
                self._note(copied)
                if as_cell:
                    self.after_cell()

    def _note(self, copied: Copied) -> None:
        if (watchers := self._watchers) is None:
            return
        synced: dict[str, Synced | None] = {}
        for path, (theirs, ours, original) in copied.items():
            if ours and (watchers.rules.returns(path, theirs.is_folder) or is_notebook(path)):
                synced[path] = Synced(ours, theirs)
                self.workspace.carry(watchers.rules, path, theirs.is_folder)
            watchers.inbound.note_copied(path, theirs, original)
        self._ledger.update(synced)

    async def _make_links(self) -> None:
        folders = tuple(f"{one.destination}/" for one in self._links)
        sent = {
            path: self._ledger.sandbox(path) for path in self._ledger.synced if f"{path}/".startswith(folders)
        }
        links = [(one.path, one.destination) for one in self._links]
        await self.link.call(files_requests.link, links=links, sent=sent)
        self._ledger.update(dict.fromkeys(sent))

    @contextlib.asynccontextmanager
    async def _foreground(self) -> AsyncIterator[None]:
        await self._stop_pulling()
        waiting = "Waiting for another notebook's sync of this project"
        try:
            async with self._turn, self._ledger.locked(lambda: self.reporter.progress(waiting)):
                self._disown_contested()
                yield
        finally:
            self._on_news()

    def _disown_contested(self) -> None:
        while self._ledger.contested:
            self.workspace.authorship.record(self._ledger.contested.pop(), None, Stamp(0))  # No file's stamp.

    async def _current(self, *, default_rules: bool = False) -> _Watchers:
        """With `default_rules`, any watchers will do: a broken `.fabricignore` keeps no result from home."""
        version, old = self.workspace.version(), self._watchers
        if self._closed:
            raise TransferError(SYNC_HAS_ENDED)
        if old and (default_rules or old.version == version) and not old.feed.failure:
            return old
        rules = self.workspace.rules(self._links, with_ignore_file=not default_rules)
        async with self._examining:
            for path, last_synced in self._ledger.synced.items():
                if not last_synced.is_dropped:
                    self.workspace.carry(rules, path, last_synced.host.is_folder)
            feed = Feed(self.link, rules, self._on_news)
            # A new watch lists all that is there. What it leaves out may have been deleted.
            feed.pending.update(dict.fromkeys(self._ledger.synced))
            if old:
                feed.causes.update({p: c for p, c in old.feed.causes.items() if not old.feed.pending.get(p)})
                old.feed.close()
                old.outbound.close()
            if self._in_cell:
                feed.set_in_cell(True)
            feed.ask_for_look(scan=True)
            outbound = Outbound(self.workspace, self.link, self._ledger, rules)
            inbound = Inbound(self.workspace, self.link, self._ledger, rules, feed, old and old.inbound)
            self._watchers = _Watchers(() if default_rules else version, rules, outbound, feed, inbound)
        return self._watchers

    async def _drop_ignored(self) -> None:
        """What the user has since put in `.fabricignore` stays on this machine, and travels no more."""
        ledger, workspace, rules = self._ledger, self.workspace, self.workspace.rules(self._links)

        def find() -> tuple[dict[str, Synced | None], list[str]]:
            dropped = {
                path: synced._replace(is_dropped=True)
                for path, synced in ledger.synced.items()
                if not (synced.is_output or path in workspace.carried)
                and rules.why_not_sent(path, synced.host.is_folder) == IGNORED
            }
            edited = [path for path in dropped if look(workspace.root, path) not in (None, ledger.host(path))]
            return {path: each for path, each in dropped.items() if each != ledger.synced[path]}, edited

        if ledger.synced and workspace.rules_version():
            dropped, edited = await in_thread(find)
            ledger.update(dropped)
            workspace.notices.about(
                edited,
                "These are ignored, and the machine has older versions: ",
                ". `%fabric upload` sends them.",
            )

    async def _check_home(self) -> None:
        """Raise if the host's folder lacks files that probably nobody deleted."""
        if absence := await in_thread(absence_at_home, self.workspace, self._ledger):
            raise absence.as_error(self.link.workspace)

    async def _check_machine(self, feed: Feed) -> None:
        """Wait for the agent's news, and empty the ledger if it is about another folder than the agent's."""
        ledger = self._ledger
        await feed.looked()
        found = feed.new_folder
        if found and found != ledger.facts.get("machine"):
            facts = found_files.facts_about(feed.pending, self.workspace.settings) if self._is_chosen else {}
            forgotten = dict.fromkeys(ledger.synced if "machine" in ledger.facts else ())
            ledger.update(forgotten, machine=found, **facts)
            if self._has_sent:
                self.reporter.notice(
                    "The project's folder on the machine was removed or replaced. Its files are sent again."
                )
        elif found:
            await feed.ask_about_unlisted(ledger.sandbox)
        if feed.new_folder == found:
            feed.new_folder = None

    async def _accept_absence(self, missing: Missing, *, of_mounts: bool = True) -> bool:
        """Fetch or delete the files that the host's folder lacks. Returns whether sync can go on."""
        ledger = self._ledger
        while (absence := await in_thread(absence_at_home, self.workspace, ledger)) and absence.paths:
            if absence.is_mount and not of_mounts:
                return False
            if missing == "delete":
                self.workspace.forced |= dict.fromkeys(absence.paths)
                continue
            ledger.update(dict.fromkeys(absence.paths))
            self.reporter.notice(f"{absence.reason}. The files that the machine still has come home.")
            if self._watchers:
                self._watchers.feed.close()  # The next watch lists them.
        return True

    async def _edits(self, watchers: _Watchers) -> Pending:
        async with self._examining:
            return await in_thread(watchers.outbound.edits) if watchers is self._watchers else {}

    async def _push(self, watchers: _Watchers, report: SyncReport) -> bool:
        await self._check_home()
        await watchers.outbound.retry_closed()
        edits = await self._edits(watchers)  # While the agent scans its own folder.
        await self._check_machine(watchers.feed)
        watchers.inbound.forget_losses()
        if self._ledger.changed:
            edits = await self._edits(watchers)
        if None in edits.values():  # A drive can go while it is being read.
            await self._check_home()
        try:
            await in_thread(watchers.outbound.check_limits, edits)
        except TransferError:
            # The files that the sandbox has stay current all the same.
            if known := {path: stamp for path, stamp in edits.items() if path in self._ledger.synced}:
                await watchers.outbound.push(known, watchers.feed, report)
            raise
        if edits:
            await watchers.outbound.push(edits, watchers.feed, report)
        self.workspace.notices.credentials(watchers.rules)
        watchers.outbound.tell_of_spared()
        self._sending_failed, self._has_sent = False, True
        return bool(edits)

    async def _sync_once(self, report: SyncReport, leaving: bool) -> None:
        failure: FabricError | None = None
        rescan = True
        try:
            watchers = await self._current()
            watchers.outbound.suspect_everything()
            watchers.feed.ask_for_look(scan=True)
            rescan = await self._push(watchers, report)
        except (ConfigError, TransferError, SandboxError) as error:
            failure, self._sending_failed = error, not isinstance(error, ConfigError)
            watchers = await self._current(default_rules=True)
        if rescan:
            watchers.feed.ask_for_look(scan=True)
        await self._pull(watchers, report, everything=True)
        if failure and not leaving:
            raise failure
        if failure:
            self._tell(failure)

    async def _pull(self, watchers: _Watchers, report: SyncReport, everything: bool) -> None:
        await self._check_home()
        await self._check_machine(watchers.feed)
        try:
            await watchers.inbound.pull(report, everything)
        finally:
            watchers.outbound.suspect(report.conflicts)
        await retire_old_copies(self.workspace, report)

    async def _note_usage(self) -> None:
        if watchers := self._watchers:
            await in_thread(usage.record, self._ledger, watchers.inbound.waiting())

    def _on_news(self) -> None:
        self._news = True
        idle = not (self._pulling or self._turn.locked() or self._closed)
        if idle and self._watchers and self._watchers.feed.pending:
            self._pulling = asyncio.create_task(self._pull_in_background())

    async def _pull_in_background(self) -> None:
        try:
            with explained():
                while self._news:
                    async with self._turn, self._ledger.locked():
                        self._news = False
                        if self._watchers:
                            await self._pull(self._watchers, SyncReport(), everything=False)
        except FabricError as error:
            if not self.link.failure:
                self.workspace.notices.once(f"Files from the sandbox did not come home. {error}")
        except Exception:
            log.exception("Bringing files home failed")
            self.workspace.notices.once("Files from the sandbox did not come home. Run `%fabric sync`.")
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
