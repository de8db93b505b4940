"""Tells one host what changes in the sandbox's workspace, once each file has come to rest."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import time
from typing import NamedTuple

from fabric_kernel.agent.files.intent import Intent, Removals
from fabric_kernel.agent.files.project_folder import identify
from fabric_kernel.agent.git import is_mirror
from fabric_kernel.common.files.open_files import SentOpen, review
from fabric_kernel.common.files.rules import NOTEBOOK, SECRET, Rules
from fabric_kernel.common.files.stamps import Stamp, parents
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.files.tracker import Changes, Tracker
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.common.layout import Layout
from fabric_kernel.common.requests.files import Cause, News, WatchOrder
from fabric_kernel.common.wire.channel import Channel

_GATHER = 0.05
_REST, _LONGEST_REST = 0.25, 60.0
# A small file that never rests, such as a log, is still reported this often.
_LOG_INTERVAL, _LOG_SIZE = 10.0, 1 << 20
_PAGE = 2000
_WORTH_ADOPTING = 5000
_FOLDERS_WITH_WORK = (".git", ".hg", ".svn", ".cache")


class _Restless(NamedTuple):
    stamp: Stamp | None
    cause: Cause
    first_change: float
    last_change: float


class Watches:
    """What the watches of all hosts on one sandbox share."""

    def __init__(self, layout: Layout) -> None:
        self.removals = Removals(layout.private)
        self.by_name: dict[str, Watch] = {}
        self.open_files: dict[str, SentOpen] = {}
        self.in_cell: set[str] = set()
        """The watches whose host runs a cell or a command, or left while it did."""
        self.work_unreported = False
        """A watch ended before it had reported all that a cell did."""

    def cell_began(self, name: str) -> None:
        self.in_cell.add(name)
        for watch in self.by_name.values():
            watch.cell_began()

    def cell_ended(self, name: str) -> None:
        self.in_cell = {other for other in self.in_cell if other != name and other in self.by_name}
        for watch in self.by_name.values():
            watch.cell_ended()


class Watch:
    def __init__(self, layout: Layout, rules: Rules, channel: Channel, name: str, watches: Watches) -> None:
        self.lock = asyncio.Lock()
        """Held while a host's files are written: looking would slow that, and report them back to it."""
        self._layout, self._root, self._rules = layout, layout.workspace, rules
        self._channel, self._name, self._watches = channel, name, watches
        self._tracker = Tracker(self._root, self._include, on_host=False)
        self._folder: str | None = None
        self._wake = asyncio.Event()
        self._order: WatchOrder = {}
        self._hurried = False
        self._restless: dict[str, _Restless] = {}
        self._rests: dict[str, float] = {}
        self._cell_since_look = bool(watches.in_cell) or watches.work_unreported
        self._gone_before_cell: set[str] = set()
        self._new_folders: set[str] = set()
        self._intent = Intent(watches.removals) if layout.may_be_purged else None
        self._unchanged_at = time.time_ns()

    async def run(self) -> None:
        self._watches.by_name[self._name], self._watches.work_unreported = self, False
        self._channel.listen(self._hear)
        try:
            cost = 0.0
            while True:
                await self._wait(cost)
                started = time.monotonic()
                await self._look()
                cost = time.monotonic() - started
        finally:
            del self._watches.by_name[self._name]
            unreported = any(change.cause == "cell" for change in self._restless.values())
            self._watches.work_unreported = self._cell_since_look or unreported
            self._tracker.close()

    def already_known(self, stamps: dict[str, Stamp | None]) -> None:
        """Don't report these: the host has written or deleted them itself."""
        for path, stamp in stamps.items():
            self._restless.pop(path, None)
            if self._intent:
                self._intent.forget(path)
            if stamp:
                if stamp.is_folder and path not in self._tracker.known:
                    self._new_folders.add(path)
                self._tracker.known[path] = stamp
            elif (known := self._tracker.known.get(path)) and not known.is_folder:
                del self._tracker.known[path]  # A folder stays for as long as it holds anything.

    def push_ended(self, entries: int) -> None:
        """A look would scan all that has just arrived. If that is much, the next sync's scan is enough."""
        if entries > _WORTH_ADOPTING and not self._cell_since_look:
            self._tracker.adopt(self._new_folders)
        self._new_folders = set()

    def cell_began(self) -> None:
        if not (self._cell_since_look or self.lock.locked() or self._tracker.quiet()):
            self._gone_before_cell = self._tracker.missing()
            self.wake()
        self._cell_since_look = True
        if self._intent:
            self._intent.cell_began()
            if not (self._hurried or self.lock.locked()):
                self._intent.caught_up()

    def cell_ended(self) -> None:
        if self.lock.locked() or self._restless or not self._tracker.quiet():
            self._hurried = True
            self.wake()
        else:
            self._cell_since_look = bool(self._watches.in_cell)

    def wake(self) -> None:
        self._wake.set()

    def _include(self, path: str, is_folder: bool) -> bool:
        if self._rules.returns(path, is_folder):
            return True
        # The host takes none of these, but it tells the user that they are only here.
        if is_folder:
            if path == ".git" and is_mirror(os.path.join(self._root, path)):
                return False
            parent, _, name = path.rpartition("/")
            return name in _FOLDERS_WITH_WORK and self._rules.returns(parent, True)
        return self._rules.why_not_sent(path) in (NOTEBOOK, SECRET)

    def _hear(self, message: bytes) -> None:
        order: WatchOrder = json.loads(message)
        if "cell" in order:
            (self._watches.cell_began if order["cell"] else self._watches.cell_ended)(self._name)
        else:
            self._order.update(order)
            self._hurried = True
            self.wake()

    async def _wait(self, cost: float) -> None:
        """Wait for a reason to look, and long enough that looking takes little of the machine's time."""
        loop, descriptor = asyncio.get_running_loop(), self._tracker.descriptor
        if descriptor is None:
            await self._sleep(max(1.0, 20 * cost))
            return
        if not self._restless:
            loop.add_reader(descriptor, self.wake)
            try:
                await self._wake.wait()
            finally:
                loop.remove_reader(descriptor)
            self._unchanged_at = time.time_ns()
        await self._sleep(min(max(_GATHER, 4 * cost), 2.0) if not self._restless else max(_REST, 4 * cost))

    async def _sleep(self, seconds: float) -> None:
        self._wake.clear()
        if not self._hurried:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), seconds)

    async def _look(self) -> None:
        order, everything = self._order, self._hurried
        self._order, self._hurried = {}, False
        async with self.lock:
            in_cell, self._cell_since_look = self._cell_since_look, bool(self._watches.in_cell)
            earlier_folder = self._folder
            since, self._unchanged_at = self._unchanged_at, time.time_ns()
            changes = await in_thread(self._changes, order.get("scan", False))
        in_cell = in_cell or self._cell_since_look
        is_listing = self._folder != earlier_folder
        self._note(changes, "cell" if in_cell else "other" if is_listing else "program", since, is_listing)
        if is_listing and self._folder:
            by_cell = in_cell and not (earlier_folder or self._intent)
            await self._tell({"folder": self._folder, "unlisted": "cell" if by_cell else "other"})
        report = self._take_rested(everything or is_listing)
        if self._intent and not self._hurried:
            self._intent.caught_up()
        for at in range(0, len(report), _PAGE):
            await self._tell({"changes": report[at : at + _PAGE]})
        if "look" in order:
            await self._tell({"looked": order["look"]})

    async def _tell(self, news: News) -> None:
        await self._channel.send_json(news)

    def _changes(self, scan: bool) -> Changes:
        if (folder := identify(self._layout)) != self._folder and self._folder:
            self._tracker.close()
            self._tracker = Tracker(self._root, self._include, on_host=False)
        self._folder = folder
        self._rules.forget_folders()
        if scan:
            self._tracker.touch()
        if self._watches.open_files:
            self._review_open_files(read_all=scan)
        changes = self._tracker.changes()
        if self._intent:
            self._watches.removals.refresh()
        return changes

    def _review_open_files(self, *, read_all: bool) -> None:
        with Tree(self._root) as tree:
            closed, changed_silently = review(tree, self._watches.open_files, read_all=read_all)
        for path in changed_silently:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                os.utime(os.path.join(self._root, path))  # The new stamp tells every host.
        for path in (*closed, *changed_silently):
            self._tracker.report_again(path)

    def _note(self, changes: Changes, cause: Cause, since: int, is_listing: bool) -> None:
        now, gone_before = time.monotonic(), self._gone_before_cell
        self._gone_before_cell = set()
        deleted = (path for path, (_, stamp) in changes.items() if gone_before and not stamp)
        early = {path for path in deleted if not gone_before.isdisjoint((path, *parents(path)))}
        if self._intent and not is_listing:
            self._intent.note(changes, since=since, in_cell=cause == "cell", before_cell=early)
        for path, (_, stamp) in changes.items():
            first = self._restless[path].first_change if path in self._restless else now
            self._restless[path] = _Restless(stamp, "program" if path in early else cause, first, now)

    def _take_rested(self, everything: bool) -> list[tuple[str, Stamp | None, Cause]]:
        now = time.monotonic()
        ready = [path for path in self._restless if everything or self._has_rested(path, now)]
        if everything:
            self._rests = {}
        else:
            # A slow writer pauses often. Each false alarm doubles the rest that its file must take.
            self._rests.update({path: min(2 * self._rests.get(path, _REST), _LONGEST_REST) for path in ready})
        deleted = [path for path in ready if not self._restless[path].stamp]
        verdicts = self._intent.judge(deleted) if self._intent else {}
        report: list[tuple[str, Stamp | None, Cause]] = []
        for path in ready:
            stamp, cause, _, _ = self._restless.pop(path)
            if stamp is None:
                report.append((path, None, verdicts.get(path, cause)))
            # A folder may have turned out to be a virtual environment while its first files were resting.
            elif self._include(path, stamp.is_folder):
                report.append((path, stamp, cause))
        return report

    def _has_rested(self, path: str, now: float) -> bool:
        stamp, _, first_change, last_change = self._restless[path]
        if stamp is None and self._intent and not self._intent.can_judge(path):
            return False
        is_log = stamp is not None and stamp.size < _LOG_SIZE and now - first_change > _LOG_INTERVAL
        return is_log or now - last_change >= self._rests.get(path, _REST)
