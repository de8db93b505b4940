"""Brings the host's files back to those of a snapshot."""

from __future__ import annotations

import contextlib
import posixpath
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.files.content import Content
from fabric_kernel.common.files.databases import DUCKDB_LOG, MAGIC, database_of
from fabric_kernel.common.files.draft import Draft
from fabric_kernel.common.files.receiver import DISK_FULL
from fabric_kernel.common.files.rules import IGNORED, SECRET, is_control, is_notebook
from fabric_kernel.common.files.sender import OUTWARD, reason_of
from fabric_kernel.common.files.spelling import Spellings
from fabric_kernel.common.files.stamps import Stamp, parents
from fabric_kernel.common.files.tree import Tree, check_path
from fabric_kernel.errors import NotFoundError, SnapshotError, did_you_mean
from fabric_kernel.snapshots import FileEntry, Store
from fabric_kernel.workspace import limits, memory
from fabric_kernel.workspace.authorship import Write
from fabric_kernel.workspace.capture import MORE_FILES, Archivist, names_folder_of
from fabric_kernel.workspace.failures import explained
from fabric_kernel.workspace.notices import printable
from fabric_kernel.workspace.reports import RestoredFiles, skipped
from fabric_kernel.workspace.workspace import Workspace


async def restore_files(
    workspace: Workspace,
    store: Store,
    entries: Sequence[FileEntry],
    written: Iterable[str] = (),
    choice: str | Sequence[str] = "cells",
    *,
    partial: bool = False,
    changed: list[str] | None = None,
    left_out: Sequence[str | dict[str, Any]] = (),
) -> RestoredFiles:
    """Bring the host's files back to `entries`. What that replaces goes into a safety snapshot first.

    `choice` is `cells`, `all`, `none`, or paths within the workspace. `written` is the snapshot's own
    list: where the notebook has no name, only for these paths do an earlier kernel's writes count.
    A `partial` snapshot, as its note says, holds only files that were replaced. Nothing else is touched.
    Each path joins `changed` as it changes, so that a restore that is cut short can be undone.
    `left_out` is the snapshot's list of skipped files, which were there although it lacks them.
    """
    if choice == "none":
        return RestoredFiles()
    if partial and choice in ("cells", "all"):
        choice = [entry.path for entry in entries]
    with explained():
        job = _Restore(workspace, store, entries, choice, [] if changed is None else changed)
        job.left_out = {each if isinstance(each, str) else str(each.get("name")) for each in left_out}
        report = await job.run(lambda tree: job.restore(tree, set(written), partial), "Restoring files")
    workspace.notices.problems("Not restored", job.problems)
    workspace.notices.parted_links(job.parted_links)
    return report


class _Restore(Archivist):
    def __init__(
        self,
        workspace: Workspace,
        store: Store,
        entries: Sequence[FileEntry],
        choice: str | Sequence[str],
        changed: list[str],
    ) -> None:
        super().__init__(workspace, store)
        try:
            self._entries = {check_path(entry.path): entry for entry in entries}
        except AgentError:
            raise SnapshotError("The snapshot names a path outside the workspace. Use another.") from None
        self.problems: dict[str, str] = {}
        self.parted_links: list[str] = []
        self.left_out: set[str] = set()
        self._changed = changed
        self._rules = workspace.rules()
        self._forced = choice != "cells"
        named = [] if choice in ("cells", "all") else [choice] if isinstance(choice, str) else choice
        self._named = {posixpath.normpath(path) for path in named}
        self._everything = choice in ("cells", "all") or "." in self._named
        self._report = RestoredFiles()
        self._writes: dict[str, Write] = {}
        self._remembered: dict[str, Any] = {}

    def restore(self, tree: Tree, written: set[str], partial: bool) -> RestoredFiles:
        authorship = self.workspace.authorship
        inherited = authorship.inherited()
        self._writes = {p: w for p, w in inherited.items() if self.workspace.notebook or p in written}
        self._writes |= authorship.current()
        self._remembered = memory.recall(self.workspace.root, "chunks")
        present = {} if partial else self._present()
        self._check_names(present)
        changes = {}
        for path in sorted(self._entries.keys() | present.keys()):
            if self._everything or path in self._named or not self._named.isdisjoint(parents(path)):
                with self._trying(path):
                    stamp = None if tree.spellings.is_taken(path) else tree.stamp(path)
                    if self._is_due(tree, path, stamp):
                        changes[path] = stamp
        self._join_databases(tree, changes, present)
        with contextlib.ExitStack() as drafts:
            self._apply(tree, changes, drafts)
        self.parted_links = tree.parted_links
        authorship.save()
        self._report.skipped = skipped(self.problems)
        return self._report

    def _join_databases(
        self, tree: Tree, changes: dict[str, Stamp | None], present: dict[str, Stamp]
    ) -> None:
        """Rewind a database and its logs together or not at all. Older snapshots hold SQLite's logs too."""
        known = self._entries.keys() | present.keys()
        groups: dict[str, list[str]] = {}
        for path in known:
            is_log = (database := database_of(path)) != path and database in known
            if is_log and (path.endswith(DUCKDB_LOG) or self._is_sqlite(database)):
                groups.setdefault(database, [database]).append(path)
        kept = self._report.kept
        for members in groups.values():
            is_rewound = not changes.keys().isdisjoint(members) and set(members).isdisjoint(kept)
            for path in members:
                with self._trying(path):
                    if is_rewound and ((stamp := tree.stamp(path)) or path in self._entries):
                        changes[path] = stamp
                    elif changes.pop(path, None):
                        kept.append(path)

    def _is_sqlite(self, path: str) -> bool:
        chunks = self._entries[path].chunks[:1] if path in self._entries else []
        return any(data.startswith(MAGIC) for data in self.store.read(chunks))

    def _present(self) -> dict[str, Stamp]:
        """What a snapshot taken now would hold. One that is over the limits was never in any."""
        stamps = self.workspace.scan(self._rules)[0] | self.workspace.carried_stamps(self._rules)
        stamps |= {path: write.stamp for path, write in self._writes.items() if write.stamp}
        for path in limits.overflow(stamps, self.workspace.settings):
            del stamps[path]
        return stamps

    def _check_names(self, present: dict[str, Stamp]) -> None:
        known = {".", *self._entries, *present}
        if self._named - known:
            known.update(parent for path in self._entries for parent in parents(path))
        for path in sorted(self._named - known):
            hint = did_you_mean(path, self._entries) or " Give its path from the workspace's top folder."
            raise NotFoundError(f"The snapshot has no file '{printable(path)}'.{hint}")

    def _is_due(self, tree: Tree, path: str, stamp: Stamp | None) -> bool:
        entry = self._entries.get(path)
        is_folder = entry.kind == "folder" if entry else bool(stamp and stamp.is_folder)
        if (
            is_notebook(path)
            or (not entry and not stamp)
            or (entry and stamp and self._is_same(tree, entry, stamp))
        ):
            return False
        reason = self._rules.why_not_sent(path, is_folder)
        # A secret gets into a snapshot when a download replaces it. Only its name brings it back.
        asked_for = reason == SECRET and path in self._named and not is_control(path)
        if not self._rules.returns(path, is_folder) and not asked_for:
            if entry:
                self.problems[path] = f"it is {reason or 'protected'}"
            return False
        if not entry and stamp and not self._could_be_saved(tree, path, stamp):
            return False
        write = self._writes.get(path)
        # An ignored file may be absent from the snapshot only because it was not travelling yet.
        if (
            not entry
            and reason == IGNORED
            and not (write and write.created and path in self.workspace.carried)
        ):
            return False
        if stamp is None or self._forced or (write and (entry or write.created)):
            return True
        if stamp and not stamp.is_folder:
            self._report.kept.append(path)
        return False

    def _could_be_saved(self, tree: Tree, path: str, stamp: Stamp) -> bool:
        """A snapshot holds no outward link and no key, so their absence from it says nothing.

        Nor does that of a file which it skipped, since the limits may have been lower then.
        """
        if not self.left_out.isdisjoint((path, names_folder_of(path), MORE_FILES)):
            return False
        if stamp.is_link:
            return tree.inner_target(path, tree.read_link(path)) is not None
        return not stamp.is_file or not self._rules.withholds(path, tree.start_of(path))

    def _is_same(self, tree: Tree, entry: FileEntry, stamp: Stamp) -> bool:
        if entry.kind == "folder":
            return stamp.is_folder
        if entry.kind == "link":
            return stamp.is_link and tree.inner_target(entry.path, tree.read_link(entry.path)) == entry.target
        if not stamp.is_file or (stamp.mode ^ entry.mode) & 0o377:
            return False
        if self._remembered.get(entry.path) == [list(stamp), entry.chunks]:
            return True
        with Content(tree, entry.path) as content:
            pieces = self.store.read(entry.chunks)
            return content.size == entry.size and all(content.read(len(data)) == data for data in pieces)

    def _apply(self, tree: Tree, changes: dict[str, Stamp | None], cleanup: contextlib.ExitStack) -> None:
        """Every new version is written out first, so a full disk or a damaged snapshot changes nothing."""
        drafts: dict[str, Draft] = {}
        for path in changes:
            if (entry := self._entries.get(path)) and entry.kind != "folder":
                with self._trying(path):
                    drafts[path] = self._draft(tree, entry, cleanup)
        replaced = [path for path, stamp in changes.items() if stamp and not stamp.is_folder]
        saved = self.keep_safe(tree, replaced, "before a restore", self._is_output)[1] if replaced else {}
        for path in replaced:
            if saved.get(path) != tree.stamp(path):
                self.problems[path] = "its present version could not be saved first"
        due = sorted(path for path in changes if path not in self.problems)
        for path in reversed(due):
            entry, before = self._entries.get(path), changes[path]
            if before and (not entry or before.is_folder != (entry.kind == "folder")):
                with self._trying(path):
                    if tree.remove(path) and not entry:
                        self._done(path, before, None)
        tree.spellings = Spellings(tree.root)  # Names have gone since it looked.
        for path in due:
            with self._trying(path):
                if path in self._entries:
                    tree.check_spelling(path)
                if path in drafts:
                    self._done(path, changes[path], drafts[path].commit(path))
                elif path in self._entries:
                    tree.make_folder(path, self._entries[path].mode)
                    self._done(path, changes[path], tree.stamp(path))

    def _is_output(self, path: str, stamp: Stamp) -> bool:
        return path in self._writes and self._writes[path].stamp == stamp

    def _draft(self, tree: Tree, entry: FileEntry, cleanup: contextlib.ExitStack) -> Draft:
        if entry.kind == "link" and (
            not entry.target or tree.inner_target(entry.path, entry.target) != entry.target
        ):
            raise OSError(0, OUTWARD)
        # It waits in the nearest folder that exists, and its time is now: to other tools this is an edit.
        nearest = next((p + "/" for p in parents(entry.path) if (s := tree.stamp(p)) and s.is_folder), "")
        stamp = Stamp(stat.S_IFREG | entry.mode, entry.size)
        draft = Draft(tree, nearest, stamp, entry.target if entry.kind == "link" else None)
        cleanup.callback(draft.discard)
        for data in self.store.read(entry.chunks) if entry.kind == "file" else ():
            draft.write(data)
            self.advance(len(data))
        draft.seal()
        return draft

    def _done(self, path: str, before: Stamp | None, after: Stamp | None) -> None:
        if path in self._writes:
            self.workspace.authorship.record(path, before, after)
        if after:
            self.workspace.carry(self._rules, path, after.is_folder)
        self.workspace.forced[path] = after
        if (stamp := after or before) and not stamp.is_folder:
            self._changed.append(path)
            report = self._report
            (report.added if not before else report.restored if after else report.removed).append(path)

    @contextlib.contextmanager
    def _trying(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in DISK_FULL:
                raise
            self.problems[path] = reason_of(error)
