"""Sends the host's edits to a remote sandbox."""

from __future__ import annotations

import threading
from collections import deque

from fabric_kernel.common.files.open_files import SentOpen, review
from fabric_kernel.common.files.receiver import IN_USE, Outcome
from fabric_kernel.common.files.rules import IGNORED, NOTEBOOK, SECRET, Rules
from fabric_kernel.common.files.sender import CREDENTIALS, UNSTEADY, Sender, Source
from fabric_kernel.common.files.stamps import TOO_DEEP, Stamp, malformed, parents, parse_stamp
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.files.tracker import Tracker
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.link import Link
from fabric_kernel.workspace import limits
from fabric_kernel.workspace.conflicts import tell_of_conflict
from fabric_kernel.workspace.deletions import note_mounts
from fabric_kernel.workspace.feed import Feed, Pending
from fabric_kernel.workspace.forecast import Forecast
from fabric_kernel.workspace.found_files import found_until, was_found
from fabric_kernel.workspace.inbound import deletions_first
from fabric_kernel.workspace.ledger import Ledger, Synced
from fabric_kernel.workspace.push import push
from fabric_kernel.workspace.renames import find_renames
from fabric_kernel.workspace.reports import SyncReport, skipped
from fabric_kernel.workspace.workspace import Workspace

_OPEN_THERE = "a process in the sandbox has it open for writing, so it waits until that closes it"
_RENAMES_AT_ONCE = 5000


class Outbound:
    """Holds for one version of the rules."""

    def __init__(self, workspace: Workspace, link: Link, ledger: Ledger, rules: Rules) -> None:
        self.waiting: set[str] = set()
        """Edits of files that a process in the sandbox holds open."""
        self._workspace, self._link, self._ledger, self._rules = workspace, link, ledger, rules
        self._tracker = Tracker(str(workspace.root), self._include)
        link.route.partials = str(ledger.folder / "partial")
        self._suspects = set(ledger.synced)
        self._doubted: deque[str] = deque()
        self._carried: set[str] = set()
        self._open_files: dict[str, SentOpen] = {}
        self._changed_silently: set[str] = set()
        self._spared: deque[str] = deque()

    def quiet(self) -> bool:
        if self._suspects or self._doubted or self._open_files:
            return False
        return len(self._carried) == len(self._workspace.carried) and self._tracker.quiet()

    async def retry_closed(self) -> None:
        """Have `edits` give those that wait for a file which is no longer open."""
        if self.waiting:
            still_open = await self._link.call(files_requests.in_use, paths=list(self.waiting))
            self._doubted += self.waiting.difference(still_open)
            self.waiting.intersection_update(still_open)

    def suspect_everything(self) -> None:
        self._doubted.append("")

    def suspect(self, paths: list[str]) -> None:
        self._doubted += paths

    def edits(self) -> Pending:
        """What the sandbox lacks. Blocks."""
        for path in self._workspace.carried - self._carried:
            self._carried.add(path)
            self._tracker.touch(path)
        while self._ledger.changed:
            self._suspects.add(self._ledger.changed.popleft())
        scans = False
        while self._doubted:
            if path := self._doubted.pop():
                self._suspects.add(path)
            else:
                scans = True
                self._tracker.touch()
                self._suspects.update(self._ledger.synced, self._tracker.known)
        self._rules.forget_folders()
        self._suspects.update(self._tracker.changes())
        if self._open_files:
            with Tree(str(self._workspace.root)) as tree:
                self._changed_silently.update(review(tree, self._open_files, read_all=scans).changed_silently)
        edits = {}
        for path in self._suspects | self._changed_silently:
            stamp, last_synced = self._tracker.known.get(path), self._ledger.host(path)
            differs = stamp != last_synced or path in self._changed_silently
            if differs and (stamp or (last_synced and self._deletion_crosses(path, last_synced.is_folder))):
                edits[path] = stamp
        self._suspects = set(edits)
        return edits

    def check_limits(self, edits: Pending) -> None:
        """Blocks."""
        grows = any(s and s.size >= (self._ledger.host(path) or Stamp(0)).size for path, s in edits.items())
        if grows and not limits.allows(self._tracker.files, self._tracker.bytes, self._workspace.settings):
            self._workspace.check_limits(
                {
                    path: stamp
                    for path, stamp in self._tracker.known.copy().items()
                    if not self._ledger.is_output(path, stamp) and self._rules.sends(path, stamp.is_folder)
                }
            )

    async def push(self, edits: Pending, feed: Feed, report: SyncReport) -> None:
        workspace, ledger = self._workspace, self._ledger
        problems = self._leave_out_excess(edits)
        problems |= {path: TOO_DEEP for path, stamp in edits.items() if stamp and stamp.hides_content(path)}
        # A cell may have put a file where one of these folders was, and that must move aside first.
        known = self._tracker.known
        folders = {path.rpartition("/")[0] for path, stamp in edits.items() if stamp}
        folders.update(*map(parents, list(folders)))
        edits |= {folder: known[folder] for folder in folders if folder in known}
        root, forced = str(workspace.root), workspace.forced
        await in_thread(note_mounts, root, ledger, [path for path in folders if path])
        if None in edits.values():
            await self._rename(edits, feed, report)
        total = sum(stamp.size for stamp in edits.values() if stamp)
        new = {path: stamp for path, stamp in edits.items() if stamp and path not in ledger.synced}
        sender = Sender(
            withholds=self._rules.withholds,
            on_progress=Forecast(workspace.reporter, new, total).advance,
        )
        self._tell_of_secrets(edits)
        with (
            Tree(root) as tree,
            self._link.channel(
                files_requests.push, watch=feed.name, found_until=found_until(ledger)
            ) as channel,
        ):
            sources = (
                Source(tree, path, path, ledger.sandbox(path), forced=forced.get(path, False) == edits[path])
                for path in deletions_first(edits)
            )

            def note(batch: list[Outcome]) -> None:
                synced: dict[str, Synced | None] = {}
                for path, theirs, problem, conflict in batch:
                    if path not in edits:
                        raise malformed("an answer")
                    if problem != UNSTEADY:
                        self._suspects.discard(path)
                        self._changed_silently.discard(path)
                    if problem == IN_USE:
                        self.waiting.add(path)
                    if problem:
                        problems[path] = _OPEN_THERE if problem == IN_USE else problem
                        continue
                    forced.pop(path, None)
                    if theirs and feed.pending.get(path, theirs) is None:
                        feed.settle(path)  # That news is older than this version.
                    ours = sender.stamps.pop(path, None)
                    ours = edits[path] if ours == edits[path] else ours  # One object for each of many files.
                    is_output = workspace.authorship.wrote(path, ours) or ledger.is_output(path, ours)
                    synced[path] = Synced(ours, theirs, is_output) if ours and theirs else None
                    if conflict:
                        tell_of_conflict(workspace, report, path, conflict)
                    elif (stamp := ours or ledger.host(path)) and not stamp.is_folder:
                        (report.sent if ours else report.deleted).append(path)
                ledger.note_sent(synced, known)

            await push(channel, sender, sources, note)
        self._open_files |= sender.open_files
        report.bytes += sender.bytes
        report.skipped += skipped(problems)
        workspace.notices.about(
            [path for path, why in problems.items() if why == files_requests.FOUND_THERE],
            "The machine's folder already had other files of these names, so each side keeps its own: ",
            ". `%fabric upload PATH PATH` takes yours, and `%fabric download PATH PATH` the machine's.",
        )
        told = (CREDENTIALS, files_requests.FOUND_THERE)
        workspace.notices.problems("Not sent", {p: why for p, why in problems.items() if why not in told})

    def tell_of_spared(self) -> None:
        self._workspace.notices.about(
            [self._spared.popleft() for _ in range(len(self._spared))],
            "Deleted here, but kept on the machine, which had them before Fabric came: ",
            ". A cell can delete them there.",
        )

    def close(self) -> None:
        self._tracker.close()

    async def _rename(self, edits: Pending, feed: Feed, report: SyncReport) -> None:
        """Have the machine rename its own files. The edits that this settles leave `edits`."""
        stopped = threading.Event()
        with Tree(str(self._workspace.root)) as tree:
            renames = await in_thread(find_renames, tree, edits, self._ledger, stopped, stop=stopped.set)
        for at in range(0, len(renames), _RENAMES_AT_ONCE):
            batch = renames[at : at + _RENAMES_AT_ONCE]
            asked = [(old, new, digest) for old, new, digest, _ in batch]
            stamps = await self._link.call(files_requests.rename, watch=feed.name, renames=asked)
            synced: dict[str, Synced | None] = {}
            for old, new, _, ours in batch:
                if theirs := parse_stamp(stamps.get(new)):
                    synced |= {old: None, new: Synced(ours, theirs, self._ledger.synced[old].is_output)}
                    report.deleted.append(old)
                    report.sent.append(new)
            self._ledger.update(synced)
            for path in synced:
                del edits[path]
                self._suspects.discard(path)
                feed.settle(path)

    def _deletion_crosses(self, path: str, is_folder: bool) -> bool:
        if not self._include(path, is_folder) or self._workspace.stays(path, is_folder):
            return False
        if is_spared := was_found(self._ledger, self._ledger.sandbox(path)):
            self._spared.append(path)
        return not is_spared

    def _include(self, path: str, is_folder: bool) -> bool:
        reason = self._rules.why_not_sent(path, is_folder)
        return reason is None or (reason in (IGNORED, NOTEBOOK) and path in self._carried)

    def _leave_out_excess(self, edits: Pending) -> dict[str, str]:
        """The user has already ignored these, so too many of them is no reason to refuse the rest."""
        ignored = {path: stamp for path, stamp in edits.items() if stamp and path in self._carried}
        excess = [
            path for path in limits.overflow(ignored, self._workspace.settings) if not self._rules.sends(path)
        ]
        for path in excess:
            del edits[path]
            self._suspects.discard(path)
        return dict.fromkeys(excess, limits.OVER_THE_LIMIT)

    def _tell_of_secrets(self, edits: Pending) -> None:
        if self._rules.negates:
            defaults = Rules(str(self._workspace.root))
            secrets = [
                path for path, stamp in edits.items() if stamp and defaults.why_not_sent(path) == SECRET
            ]
            self._workspace.notices.about(secrets, "Sending what may be secret, as .fabricignore asks: ")
