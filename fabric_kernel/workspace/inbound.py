"""Brings home what has changed in a remote sandbox."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections import deque

from fabric_kernel.common.files.receiver import IN_USE, Outcome
from fabric_kernel.common.files.rules import ENVIRONMENT, IGNORED, Rules
from fabric_kernel.common.files.sender import OUTWARD, UNSTEADY
from fabric_kernel.common.files.stamps import TOO_DEEP, Stamp, malformed, walk
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.common.requests.files import FOUND_THERE, Cause
from fabric_kernel.errors import NotFoundError, SnapshotError
from fabric_kernel.link import Link
from fabric_kernel.reporter import format_bytes
from fabric_kernel.workspace.authorship import look
from fabric_kernel.workspace.conflicts import tell_of_conflict
from fabric_kernel.workspace.deletions import lost_on_machine, open_home
from fabric_kernel.workspace.feed import Feed, Pending
from fabric_kernel.workspace.found_files import TOO_MUCH, was_found
from fabric_kernel.workspace.homecoming import Aside, Homecoming, why_it_stays
from fabric_kernel.workspace.ledger import Ledger, Synced
from fabric_kernel.workspace.reports import Original, SyncReport, skipped
from fabric_kernel.workspace.twins import copy_originals
from fabric_kernel.workspace.workspace import Workspace

STAYS = "it is listed under `stay` in .fabric"
_NEVER_NAMED = (STAYS, FOUND_THERE, f"it is {ENVIRONMENT}")
_OPEN_HERE = "a program on this computer has it open for writing"
_NOT_SAVED = "the version on this computer could not be put in a safety snapshot first"
_BATCH = 20_000
_MAX_NAMED = 1000
# The store keeps only so many safety snapshots. Those of cells' output must not crowd out the others.
_MAX_SAVED_OUTPUTS = 20


def deletions_first(stamps: Pending) -> list[str]:
    """An order in which a folder is empty when it is removed, and there before it is filled."""
    paths = sorted(stamps)
    return [path for path in reversed(paths) if not stamps[path]] + [path for path in paths if stamps[path]]


class Inbound:
    """Holds for one version of the rules. Its caller holds the ledger's lock."""

    def __init__(
        self,
        workspace: Workspace,
        link: Link,
        ledger: Ledger,
        rules: Rules,
        feed: Feed,
        earlier: Inbound | None,
    ) -> None:
        self.staying: dict[str, tuple[Stamp, str]] = {}
        """What does not come home, with the reason."""
        self._workspace, self._link, self._ledger, self._rules, self._feed = (
            workspace,
            link,
            ledger,
            rules,
            feed,
        )
        self._began: int = earlier._began if earlier else time.time_ns()
        self._copied: Pending = earlier._copied if earlier else {}
        """Versions that an upload or a download has copied. They wait for a sync, and are no loss."""
        self._originals: dict[str, tuple[Stamp, Original]] = earlier._originals if earlier else {}
        self._asides: dict[str, Aside] = earlier._asides if earlier else {}
        self._saved_outputs: deque[str] = earlier._saved_outputs if earlier else deque()
        self._failed: dict[str, tuple[Stamp | None, Cause]] = {}
        """Versions that did not come. They are tried again at a sync, or when the agent names them again."""

    def waiting(self) -> list[Stamp]:
        """The stamps of what the machine has and the host lacks."""
        failed = {path: stamp for path, (stamp, _) in self._failed.items()}
        unsynced = (
            stamp for path, stamp in (failed | self._feed.pending).items() if path not in self._ledger.synced
        )
        return [*(stamp for stamp, _ in self.staying.values()), *filter(None, unsynced)]

    def note_copied(self, path: str, stamp: Stamp, original: Original | None) -> None:
        self._copied[path] = stamp
        self.staying.pop(path, None)
        if original:
            self._originals[path] = stamp, original

    def forget_losses(self) -> None:
        """Take what has vanished on the machine out of the ledger, so that it is sent again."""
        feed, ledger = self._feed, self._ledger
        feed.has_losses = False
        lost = lost_on_machine(feed, ledger)
        files = [p for p in lost if not ledger.synced[p].host.is_folder and self._rules.returns(p)]
        ledger.update(dict.fromkeys(lost))
        for path in lost:
            feed.settle(path)
        self._workspace.notices.about(
            [path for path in files if look(self._workspace.root, path)],
            "These vanished on the machine, and are sent again: ",
            ". To remove a file for good, delete it on this computer.",
        )

    async def pull(self, report: SyncReport, everything: bool) -> None:
        """Without `everything`, large files, uploads and half-written files wait."""
        feed, problems = self._feed, dict[str, str]()
        self._rules.forget_folders()
        if everything:
            for path, (stamp, cause) in self._failed.items():
                if path not in feed.pending:
                    feed.pending[path], feed.causes[path] = stamp, cause
        due = self._choose(problems, everything)
        if everything and self._originals:
            await self._copy_originals(due, report)
        paths = deletions_first(due)
        try:
            for at in range(0, len(paths), _BATCH):
                await self._fetch(
                    {path: due[path] for path in paths[at : at + _BATCH]}, report, problems, everything
                )
        finally:
            self._workspace.notices.problems(
                "Still only in the sandbox", problems, " `%fabric download` can fetch a file."
            )
        if everything:
            left = {
                path: why for path, (_, why) in itertools.islice(self.staying.items(), _MAX_NAMED)
            } | problems
            report.skipped += skipped({path: why for path, why in left.items() if why not in _NEVER_NAMED})
            report.only_there = skipped(
                {p: why for p, why in left.items() if why != OUTWARD and due.get(p, True)}
            )

    def _choose(self, problems: dict[str, str], everything: bool) -> Pending:
        feed, ledger, workspace = self._feed, self._ledger, self._workspace
        due, large, limit = {}, [], workspace.settings.large_file
        lost = lost_on_machine(feed, ledger)
        feed.has_losses |= bool(lost)
        for path, stamp in list(feed.pending.items()):
            self._failed.pop(path, None)
            self.staying.pop(path, None)
            if stamp and stamp.hides_content(path):
                problems[path] = TOO_DEEP
                self.staying[path] = stamp, TOO_DEEP
            if path in lost:
                feed.causes[path] = "other"
            elif stamp == ledger.sandbox(path):
                if path in ledger.replaced_by_others:  # Another notebook brought it home first.
                    self._claim_too(path, ledger.replaced_by_others.pop(path))
                feed.settle(path)
            elif reason := self._why_it_stays(path, stamp):
                self._leave(path, stamp, reason, problems)
            elif everything or not stamp:
                due[path] = stamp
            elif stamp != self._copied.get(path):
                if stamp.size > limit:
                    large.append(path)
                else:
                    due[path] = stamp
        advice = ". Such files come home with `%fabric sync`, `%fabric download`, a handoff or shutdown."
        workspace.notices.about(large, f"Over {format_bytes(limit)}, and so still in the sandbox: ", advice)
        return due

    def _why_it_stays(self, path: str, stamp: Stamp | None) -> str | None:
        ledger = self._ledger
        is_folder = (stamp or ledger.synced[path].host).is_folder
        if self._workspace.stays(path, is_folder):
            return STAYS
        if reason := why_it_stays(self._rules, path, is_folder):
            return reason
        if path in ledger.synced or not was_found(ledger, stamp):
            return None
        if look(self._workspace.root, path):
            return FOUND_THERE
        return TOO_MUCH if ledger.facts["found_too_much"] else None

    def _leave(self, path: str, stamp: Stamp | None, reason: str, problems: dict[str, str]) -> None:
        self._feed.settle(path)
        if stamp is None:
            if reason != STAYS:
                self._ledger.update({path: None})  # A notebook that a cell has deleted is sent again.
        elif stamp != self._copied.get(path):
            if stamp.is_folder and (reason == STAYS or look(self._workspace.root, path)):
                return
            self.staying[path] = stamp, reason
            if reason not in _NEVER_NAMED:
                problems[path] = reason

    async def _copy_originals(self, due: Pending, report: SyncReport) -> None:
        originals = {path: one for path, (stamp, one) in self._originals.items() if due.get(path) == stamp}
        stopped, root = threading.Event(), str(self._workspace.root)
        stamps = await in_thread(copy_originals, root, originals, stopped, stop=stopped.set)
        self._ledger.update({path: Synced(stamp, self._originals[path][0]) for path, stamp in stamps.items()})
        self._originals.clear()
        for path, stamp in stamps.items():
            self._workspace.record(self._rules, path, None, stamp)
            report.received.append(path)
            del due[path]

    async def _fetch(
        self, due: Pending, report: SyncReport, problems: dict[str, str], everything: bool
    ) -> None:
        workspace, feed, ledger = self._workspace, self._feed, self._ledger
        total = sum(stamp.size for stamp in due.values() if stamp)
        snapshot, saved = await self._keep_safe(due, problems)
        # Overwriting a file that it could read is a cell's daily work. These may come as a surprise.
        surprises = {
            path
            for path, stamp in saved.items()
            if not self._is_output(path, stamp) and not (due[path] and path in ledger.synced)
        }
        folders = [path for path, stamp in due.items() if not stamp and ledger.synced[path].host.is_folder]
        max_size = None if everything else workspace.settings.large_file
        answered: set[str] = set()
        arrivals: dict[str, tuple[Stamp | None, Stamp | None]] = {}

        def settle(path: str) -> None:
            if path in feed.pending and feed.pending[path] is due[path]:
                feed.settle(path)

        def note(outcomes: list[Outcome]) -> None:
            synced: dict[str, Synced | None] = {}
            for outcome in outcomes:
                if (path := outcome.path) not in due:
                    raise malformed("a file that was not asked for")
                answered.add(path)
                if outcome.problem:
                    self._failed[path] = due[path], feed.cause(path)
                    if everything or outcome.problem != UNSTEADY:
                        problems[path] = _OPEN_HERE if outcome.problem == IN_USE else outcome.problem
                else:
                    before, theirs = arrivals[path]
                    synced[path] = self._arrived(outcome, before, theirs, report)
                settle(path)
            ledger.update(synced)
            if everything:
                workspace.reporter.progress("Bringing files home", receiver.bytes, total)

        paths = {path: ledger.sandbox(path) for path in due}
        with open_home(workspace, ledger) as tree:
            receiver = Homecoming(tree, self._rules, ledger, set(due), saved, self._asides, max_size)
            arrivals = receiver.arrivals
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
                workspace.notices.parted_links(tree.parted_links)
        for path in due.keys() - answered:
            settle(path)
        report.bytes += receiver.bytes
        self._name_unsent_files(folders)

    def _name_unsent_files(self, removed_folders: list[str]) -> None:
        root, rules = str(self._workspace.root), self._rules
        for folder in removed_folders:
            inside = walk(
                root, lambda path, is_folder: rules.why_not_sent(path, is_folder) != ENVIRONMENT, folder
            )
            self._workspace.notices.about(
                [
                    path
                    for path, s in itertools.islice(inside, _MAX_NAMED)
                    if not (s.is_folder or rules.sends(path))
                ],
                "A cell removed or renamed their folder, but these were never sent and stay in the old one: ",
            )

    def _arrived(
        self, outcome: Outcome, before: Stamp | None, theirs: Stamp | None, report: SyncReport
    ) -> Synced | None:
        path, after, _, conflict = outcome
        ledger = self._ledger
        if conflict:
            tell_of_conflict(self._workspace, report, path, conflict)
            if conflict != path:
                self._note_author(conflict, None, self._asides[path].host, cause_of=path)
            # The host's version still differs from the ledger's, and so is the next to be sent.
            return Synced(ledger.host(path) or Stamp(0), theirs) if theirs else None
        is_output, claims = self._is_output(path, after), 0
        if before != after and theirs != ledger.sandbox(path):
            self._note_author(path, before, after)
            is_output, claims = self._feed.cause(path) != "other", int(self._feed.cause(path) == "cell")
            if (stamp := after or before) and not stamp.is_folder:
                (report.received if after else report.deleted).append(path)
        return Synced(after, theirs, is_output, claims) if after and theirs else None

    def _claim_too(self, path: str, before: Stamp | None) -> None:
        """If the other notebook was in a cell as well, the author is in doubt, and no restore removes it."""
        synced = self._ledger.synced.get(path)
        if synced and synced.claims and self._feed.has_run_cells and self._feed.cause(path) == "cell":
            self._ledger.update({path: synced._replace(claims=2)})
            self._workspace.carry(self._rules, path, synced.host.is_folder)
        elif synced:
            self._note_author(path, before, synced.host)

    def _note_author(self, path: str, before: Stamp | None, after: Stamp | None, cause_of: str = "") -> None:
        """Other notebooks share the folder. Between cells, only a file that cells began stays this one's."""
        workspace, cause = self._workspace, self._feed.cause(cause_of or path)
        if cause == "cell" or (cause == "program" and workspace.authorship.wrote(path, before)):
            workspace.record(self._rules, path, before, after)
        elif after:
            workspace.carry(self._rules, path, after.is_folder)

    def _is_output(self, path: str, stamp: Stamp | None) -> bool:
        return self._ledger.is_output(path, stamp) or self._workspace.authorship.wrote(path, stamp)

    def _is_replaceable(self, path: str, present: Stamp) -> bool:
        """Whether the host's version is as the sandbox last had it, or is an old one that was never sent."""
        if path in self._ledger.synced:
            return present == self._ledger.host(path)
        is_old = present.is_file and present.changed < self._began
        return is_old and self._feed.cause(path) != "other" and self._rules.why_not_sent(path) == IGNORED

    async def _keep_safe(self, due: Pending, problems: dict[str, str]) -> tuple[str | None, dict[str, Stamp]]:
        """Save the host's versions that `due` replaces. If the store fails, those paths leave `due`."""
        workspace = self._workspace
        found = await in_thread(lambda: {path: look(workspace.root, path) for path in due})
        at_risk = {p: s for p, s in found.items() if s and not s.is_folder and self._is_replaceable(p, s)}
        if not at_risk:
            return None, {}
        from fabric_kernel.snapshots import Store
        from fabric_kernel.workspace.capture import Archivist

        try:
            archivist = Archivist(workspace, store := Store())
            snapshot, saved = await archivist.run(
                lambda tree: archivist.keep_safe(tree, at_risk, "before a sync", self._is_output)
            )
        except SnapshotError as error:
            workspace.notices.once(str(error))
            for path in at_risk:
                self._failed[path], problems[path] = (due.pop(path), self._feed.cause(path)), _NOT_SAVED
                self._feed.settle(path)
            return None, {}
        if snapshot and all(self._is_output(path, stamp) for path, stamp in saved.items()):
            self._saved_outputs.append(snapshot)
            if len(self._saved_outputs) > _MAX_SAVED_OUTPUTS:
                with contextlib.suppress(NotFoundError):  # The store's own limit was quicker.
                    await in_thread(store.forget, workspace.root, self._saved_outputs.popleft())
        return snapshot, {path: stamp for path, stamp in saved.items() if stamp == at_risk[path]}
