"""A local sandbox sees the host's folder, so nothing moves. The host only notes what cells change there."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

from fabric_kernel.common.files.rules import IGNORE_FILE, IGNORED, Rules
from fabric_kernel.common.files.stamps import walk
from fabric_kernel.common.files.tracker import Changes, Tracker
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.errors import ConfigError
from fabric_kernel.link import Link
from fabric_kernel.reporter import Reporter
from fabric_kernel.workspace.attribution import Attribution, Span
from fabric_kernel.workspace.copy import Copy, Missing
from fabric_kernel.workspace.workspace import Workspace

if TYPE_CHECKING:
    from fabric_kernel.workspace.reports import Copied, SyncReport

# An ignored folder with more than this is a data set, and scanning it would hold up the first cell.
_MAX_IGNORED_ENTRIES = 5000
_CLOCK_SLACK = 20 * 10**6


class SharedCopy(Copy):
    def __init__(
        self, workspace: Workspace, link: Link, reporter: Reporter, private: Path | None = None
    ) -> None:
        super().__init__(workspace, link, reporter)
        self._attribution = Attribution(private, workspace.authorship)
        self._root = str(workspace.root)
        self._rules = Rules(self._root)
        self._small: dict[str, bool] = {}
        self._tracker: Tracker | None = None
        self._looking: asyncio.Future[None] | None = None
        self._cell_began: int | None = None
        self._uploads = 0
        self._rules_version: tuple[int, ...] | None = None

    async def start(self, *, resumed: bool = False) -> int:
        self._look_in_thread(None)
        return 0

    async def before_cell(self, code: str = "") -> None:
        await self.workspace.carry_notebooks(code)  # For the sandbox that a handoff leads to.
        await self._catch_up()
        self._attribution.forget_testimony()
        self._cell_began = self._cell_began or time.time_ns()

    def after_cell(self) -> None:
        span, self._cell_began = self._span(), None
        if span is None or self._tracker is None:
            return
        if self._looking or not self._tracker.brief():
            self._look_in_thread(span)
        elif not self._tracker.quiet():
            self._finish(self._look(span))

    async def sync(self, missing: Missing | None = None, *, leaving: bool = False) -> SyncReport:
        from fabric_kernel.workspace import reports

        await self._catch_up()
        return reports.SyncReport()

    async def close(self) -> None:
        await self._wait()
        if self._tracker:
            self._tracker.close()
            self._tracker = None
        await asyncio.to_thread(self.workspace.authorship.save)

    async def _catch_up(self) -> None:
        await self._wait()
        if self._tracker and not self._tracker.quiet():
            self._look_in_thread(self._span())
            await self._wait()

    def _span(self) -> Span | None:
        return Span(self._cell_began, time.time_ns(), self._uploads > 0) if self._cell_began else None

    @contextlib.asynccontextmanager
    async def _by_hand(self, writes: bool) -> AsyncIterator[Copied]:
        as_cell = writes and self._cell_began is None
        await (self.before_cell() if as_cell else self._catch_up())
        self._uploads += writes
        try:
            yield {}
        finally:
            if as_cell:
                self.after_cell()
            elif writes:
                self._look_in_thread(self._span())
            self._uploads -= writes

    async def _wait(self) -> None:
        while self._looking:
            self.reporter.progress("Looking through the project's files")
            await asyncio.shield(self._looking)

    def _look_in_thread(self, cell: Span | None) -> None:
        earlier = self._looking

        async def look() -> None:
            try:
                if earlier:
                    await earlier
                self._finish(await asyncio.to_thread(self._look, cell))
            finally:
                if self._looking is task:
                    self._looking = None

        task = self._looking = asyncio.ensure_future(look())

    def _finish(self, cell_wrote_rules: bool) -> None:
        if cell_wrote_rules:
            self.workspace.doubt_rules()

    def _look(self, cell: Span | None) -> bool:
        """Take in what has changed, and note the work of the cell that ran in this span, if one did."""
        first = self._tracker is None
        if self._tracker is None:
            limit = 2 * self.workspace.settings.max_workspace_files
            self._tracker = Tracker(self._root, self._include, limit=limit)
        tracker = self._tracker
        if (version := self.workspace.rules_version()) != self._rules_version:
            self._rules_version = version
            with contextlib.suppress(ConfigError):  # Snapshots and handoffs report it. Cells run on.
                self._rules = self.workspace.rules()
            tracker.touch()
        self._rules.forget_folders()
        try:
            changes = tracker.changes()
            if not first:
                with Tree(self._root) as tree:
                    for path, (_, stamp) in changes.items():
                        if stamp and path.endswith(".py"):
                            if not cell:
                                stamp.settle()
                            tree.refresh_module(path)
        except OSError:
            return False
        if cell:
            self._record(cell, changes, exact=tracker.complete and IGNORE_FILE not in changes)
        if first or any(stamp and stamp.is_folder for change in changes.values() for stamp in change):
            self._attribution.watch(tracker.known)
        return cell is not None and IGNORE_FILE in changes

    def _record(self, cell: Span, changes: Changes, *, exact: bool) -> None:
        for path, (before, after) in self._attribution.work_of(cell, changes).items():
            # A scan with other limits or rules also finds files that were there all along.
            in_time = after is None or (
                after.changed <= cell.ended and (exact or after.changed > cell.began - _CLOCK_SLACK)
            )
            if in_time and path != IGNORE_FILE:
                self.workspace.record(self._rules, path, before, after)

    def _include(self, path: str, is_folder: bool) -> bool:
        if path == IGNORE_FILE:
            return True
        if not self._rules.returns(path, is_folder):
            return False
        if not is_folder or self._rules.why_not_sent(path, True) != IGNORED:
            return True
        if not self._rules.sends(path.rpartition("/")[0], True):
            return True
        if path not in self._small:
            beyond = itertools.islice(walk(self._root, self._rules.returns, path), _MAX_IGNORED_ENTRIES, None)
            self._small[path] = next(beyond, None) is None
        return self._small[path]
