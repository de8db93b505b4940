"""Writes what cells changed into the host's folder, and never over a version that could be lost."""

from __future__ import annotations

from typing import NamedTuple

from fabric_kernel.common.files.databases import DUCKDB_LOG, database_of
from fabric_kernel.common.files.draft import Draft
from fabric_kernel.common.files.receiver import Item, Outcome, Receiver
from fabric_kernel.common.files.rules import Rules
from fabric_kernel.common.files.sender import UNSTEADY
from fabric_kernel.common.files.stamps import Stamp, malformed
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.workspace.ledger import Ledger


class Aside(NamedTuple):
    """A conflict copy on the host, and the sandbox's version that it holds."""

    name: str
    host: Stamp | None
    sandbox: Stamp | None


def why_it_stays(rules: Rules, path: str, is_folder: bool) -> str | None:
    if rules.returns(path, is_folder):
        return None
    return f"it is {rules.why_not_sent(path, is_folder) or 'protected on this computer'}"


class Homecoming(Receiver):
    def __init__(
        self,
        tree: Tree,
        rules: Rules,
        ledger: Ledger,
        wanted: set[str],
        saved: dict[str, Stamp],
        asides: dict[str, Aside],
        max_size: int | None,
    ) -> None:
        """Only the versions in `saved` may be replaced. `asides` holds the conflict copies made so far."""
        super().__init__(tree)
        self.arrivals: dict[str, tuple[Stamp | None, Stamp | None]] = {}
        """By path, the host's stamp before, and the sandbox's."""
        self._rules, self._ledger, self._wanted, self._saved = rules, ledger, wanted, saved
        self._asides, self._max_size = asides, max_size

    def may_compare(self, path: str) -> bool:
        """Only with a version that the sandbox has had."""
        return path in self._wanted and self.tree.stamp(path) == self._ledger.host(path)

    def refusal(self, item: Item) -> str | None:
        if item.path not in self._wanted or item.path in self.arrivals:
            raise malformed("a file that was not asked for")
        if item.stamp and self._max_size is not None and item.stamp.size > self._max_size:
            return UNSTEADY
        last_synced = item.stamp or self._ledger.sandbox(item.path)
        return why_it_stays(self._rules, item.path, bool(last_synced and last_synced.is_folder))

    def place(self, item: Item, draft: Draft | None) -> Outcome:
        path, present = item.path, self.tree.stamp(item.path)
        self.arrivals[path] = present, item.stamp
        if item.stamp == self._ledger.sandbox(path):
            return Outcome(path, self._ledger.host(path))
        if path.endswith(DUCKDB_LOG) and self._has_changed_here(database_of(path)):
            raise OSError(0, "its database has changed on this computer")
        if present is None:
            return self.overwrite(item, draft, None)
        known = path in self._ledger.synced
        if present.is_folder:
            if item.stamp and item.stamp.is_folder:
                return super().place(item, None) if known else Outcome(path, present)
            if (known and self.tree.remove(path)) or item.stamp is None:
                return self.overwrite(item, draft, None)
        elif self._saved.get(path) == present and (known or item.stamp):
            return self.overwrite(item, draft, present)
        if self.is_same(item, draft, present):
            return Outcome(path, present)
        if item.stamp is None:
            return Outcome(path, conflict=path)
        if draft is None:
            raise OSError(0, "a file or a link on this computer has that name")
        return Outcome(path, conflict=self._set_aside(item, draft))

    def _has_changed_here(self, path: str) -> bool:
        before = self.arrivals[path][0] if path in self.arrivals else self.tree.stamp(path)
        return before is not None and before != self._ledger.host(path)

    def _set_aside(self, item: Item, draft: Draft) -> str:
        """A cell that keeps writing the file updates one copy, until the host's version has been sent."""
        path, last = item.path, self._asides.get(item.path)
        is_same_conflict = last and last.sandbox == self._ledger.sandbox(path)
        name = last.name if last and is_same_conflict and self.tree.stamp(last.name) == last.host else None
        name = name or self.conflict_name(path)
        self._asides[path] = Aside(name, draft.commit(name), item.stamp)
        return name
