"""Brings home what has changed in a remote sandbox."""

from __future__ import annotations

import contextlib
import threading
from collections import deque

from fabric_kernel.common.files.receiver import Outcome
from fabric_kernel.common.files.rules import Rules
from fabric_kernel.common.files.sender import UNSTEADY
from fabric_kernel.common.files.stamps import Stamp, malformed
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.errors import NotFoundError
from fabric_kernel.link import Link
from fabric_kernel.reporter import format_bytes
from fabric_kernel.workspace.authorship import look
from fabric_kernel.workspace.homecoming import Homecoming, is_replaceable, why_it_stays
from fabric_kernel.workspace.ledger import Ledger, Synced
from fabric_kernel.workspace.notices import printable
from fabric_kernel.workspace.reports import Original, SyncReport, skipped
from fabric_kernel.workspace.twins import copy_originals
from fabric_kernel.workspace.workspace import Workspace

Pending = dict[str, Stamp | None]
_BATCH = 20_000
_MAX_TOLD = 10
# The store keeps only so many safety snapshots. Those of cells' output must not crowd out the user's files.
_MAX_SAVED_OUTPUTS = 20


def deletions_first(stamps: Pending) -> list[str]:
    """An order in which a folder is empty when it is removed, and there before it is filled."""
    paths = sorted(stamps)
    return [path for path in reversed(paths) if not stamps[path]] + [path for path in paths if stamps[path]]


def tell_of_conflict(workspace: Workspace, report: SyncReport, path: str, aside: str) -> None:
    report.conflicts.append(path)
    if len(report.conflicts) > _MAX_TOLD:
        workspace.notices.once("More files changed on both sides. Look for names with `.sandbox-conflict`.")
    elif aside == path:
        workspace.notices.about(
            [path], "", " was deleted on one side and changed on the other, so it is kept."
        )
    else:
        kept = f" changed both here and in the sandbox. The sandbox's version is kept as {printable(aside)}."
        workspace.notices.about([path], "", kept)


class Inbound:
    def __init__(self, workspace: Workspace, link: Link, ledger: Ledger) -> None:
        self._postponed: Pending = {}
        """Versions that are left until everything must be level: uploads, and those that failed to come."""
        self._workspace, self._link, self._ledger = workspace, link, ledger
        self._asides: dict[str, tuple[str, Stamp | None]] = {}
        self._originals: dict[str, tuple[Stamp, Original]] = {}
        self._saved_outputs: deque[str] = deque()

    def postpone(self, path: str, stamp: Stamp, original: Original | None) -> None:
        self._postponed[path] = stamp
        if original:
            self._originals[path] = stamp, original

    async def pull(self, rules: Rules, pending: Pending, report: SyncReport, everything: bool) -> None:
        """Paths leave `pending` as they are dealt with. Without `everything`, large files stay in it."""
        problems: dict[str, str] = {}
        rules.forget_folders()
        due = self._choose(rules, pending, problems, everything)
        if everything and self._originals:
            await self._copy_originals(rules, due, report)
        paths = deletions_first(due)
        try:
            for at in range(0, len(paths), _BATCH):
                batch = {path: due[path] for path in paths[at : at + _BATCH]}
                await self._fetch(rules, batch, pending, report, problems, everything)
        finally:
            self._workspace.notices.problems(
                "Still only in the sandbox", problems, " `%fabric download` can fetch a file."
            )
            report.skipped += skipped(problems)

    def _choose(self, rules: Rules, pending: Pending, problems: dict[str, str], everything: bool) -> Pending:
        due, large, limit = {}, [], self._workspace.settings.large_file
        for path, stamp in list(pending.items()):
            if stamp == self._ledger.sandbox(path):
                del pending[path]
            elif reason := why_it_stays(rules, path, (stamp or self._ledger.synced[path].host).is_folder):
                del pending[path]
                if stamp and stamp != self._postponed.get(path):
                    problems[path] = reason
            elif everything or not stamp:
                due[path] = stamp
            elif stamp != self._postponed.get(path):
                if stamp.size > limit:
                    large.append(path)
                else:
                    due[path] = stamp
        advice = ". Such files come home with `%fabric sync`, `%fabric download`, a handoff or shutdown."
        self._workspace.notices.about(
            large, f"Over {format_bytes(limit)}, and so still in the sandbox: ", advice
        )
        return due

    async def _copy_originals(self, rules: Rules, due: Pending, report: SyncReport) -> None:
        originals = {path: one for path, (stamp, one) in self._originals.items() if due.get(path) == stamp}
        stopped, root = threading.Event(), str(self._workspace.root)
        stamps = await in_thread(copy_originals, root, originals, stopped, stop=stopped.set)
        self._ledger.update({path: Synced(stamp, self._originals[path][0]) for path, stamp in stamps.items()})
        self._originals.clear()
        for path, stamp in stamps.items():
            self._workspace.record(rules, path, None, stamp)
            report.received.append(path)
            del due[path]

    async def _fetch(
        self,
        rules: Rules,
        due: Pending,
        pending: Pending,
        report: SyncReport,
        problems: dict[str, str],
        everything: bool,
    ) -> None:
        workspace, total = self._workspace, sum(stamp.size for stamp in due.values() if stamp)
        snapshot, saved = await self._keep_safe(rules, due)
        # Overwriting a file that it could read is a cell's daily work. These may come as a surprise.
        surprises = {
            path
            for path in saved
            if not workspace.authorship.wrote(path, saved[path])
            and not (due[path] and path in self._ledger.synced)
        }
        max_size = None if everything else workspace.settings.large_file
        with Tree(str(workspace.root)) as tree:
            receiver = Homecoming(tree, rules, self._ledger, set(due), saved, self._asides, max_size)

            answered: set[str] = set()

            def settle(path: str) -> None:
                if path in pending and pending[path] == due[path]:
                    del pending[path]

            def note(outcomes: list[Outcome]) -> None:
                synced: dict[str, Synced | None] = {}
                for outcome in outcomes:
                    if (path := outcome.path) not in due:
                        raise malformed("a file that was not asked for")
                    answered.add(path)
                    if outcome.problem:
                        self._postponed[path] = due[path]
                        if everything or outcome.problem != UNSTEADY:
                            problems[path] = outcome.problem
                        continue
                    synced[path] = self._arrived(rules, outcome, *receiver.arrivals[path], report)
                    settle(path)
                self._ledger.update(synced)
                if everything:
                    workspace.reporter.progress("Bringing files home", receiver.bytes, total)

            paths = {path: self._ledger.sandbox(path) for path in due}
            try:
                with self._link.channel(
                    files_requests.pull, paths=paths, steady_only=not everything
                ) as channel:
                    await receiver.receive(channel, note)
            finally:  # A pull that is cut short may have replaced files, of which no later one knows.
                way_back = f". `%fabric restore {snapshot} --files PATH` brings a file back."
                workspace.notices.about(
                    surprises & {*report.received, *report.deleted}, "A cell deleted or replaced ", way_back
                )
            for path in due.keys() - answered:
                settle(path)
        report.bytes += receiver.bytes

    def _arrived(
        self, rules: Rules, outcome: Outcome, before: Stamp | None, theirs: Stamp | None, report: SyncReport
    ) -> Synced | None:
        path, after, _, conflict = outcome
        if conflict:
            tell_of_conflict(self._workspace, report, path, conflict)
            # The host's version stays unlevel, and is the next to be sent.
            return Synced(self._ledger.host(path) or Stamp(0), theirs) if theirs else None
        if before != after and theirs != self._ledger.sandbox(path):
            self._workspace.record(rules, path, before, after)
            if (stamp := after or before) and not stamp.is_folder:
                (report.received if after else report.deleted).append(path)
        return Synced(after, theirs) if after and theirs else None

    async def _keep_safe(self, rules: Rules, due: Pending) -> tuple[str | None, dict[str, Stamp]]:
        workspace = self._workspace
        found = await in_thread(lambda: {path: look(workspace.root, path) for path in due})
        at_risk = {
            path: stamp
            for path, stamp in found.items()
            if stamp and not stamp.is_folder and is_replaceable(rules, self._ledger, path, stamp)
        }
        if not at_risk:
            return None, {}
        from fabric_kernel.snapshots import Store
        from fabric_kernel.workspace.capture import Archivist

        archivist = Archivist(workspace, store := Store())
        snapshot, saved = await archivist.run(
            lambda tree: archivist.keep_safe(tree, at_risk, "before a sync")
        )
        if snapshot and all(workspace.authorship.wrote(path, stamp) for path, stamp in saved.items()):
            self._saved_outputs.append(snapshot)
            if len(self._saved_outputs) > _MAX_SAVED_OUTPUTS:
                with contextlib.suppress(NotFoundError):
                    await in_thread(store.forget, workspace.root, self._saved_outputs.popleft())
        return snapshot, {path: stamp for path, stamp in saved.items() if stamp == at_risk[path]}
