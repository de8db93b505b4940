"""Copies what the user names from a sandbox to the host, and nothing else."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import posixpath

from fabric_kernel.common.files import selection
from fabric_kernel.common.files.draft import Draft
from fabric_kernel.common.files.receiver import Item, Outcome, Receiver
from fabric_kernel.common.files.rules import CONTROL, SECRET, is_control
from fabric_kernel.common.files.stamps import Stamp, malformed
from fabric_kernel.common.files.tree import Tree, check_path
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.link import Link
from fabric_kernel.reporter import Reporter
from fabric_kernel.workspace.reports import Copied, Transferred, TransferReport
from fabric_kernel.workspace.transfers import conclude, origin_of, parse_names, resolve_safely, with_first
from fabric_kernel.workspace.workspace import Workspace


async def download(
    workspace: Workspace,
    link: Link,
    reporter: Reporter,
    source: str,
    destination: str,
    cwd: str | None,
    copied: Copied,
) -> TransferReport:
    with link.channel(files_requests.download, source=source, cwd=cwd) as channel:
        found = await channel.receive_json()
        origins = parse_names(found.get("inside") if type(found) is dict else None)
        _check_matches(source, list(origins))
        single = (
            len(origins) == 1 and "" not in origins and not (found.get("glob") and selection.is_glob(source))
        )
        total = found.get("size") if type(found.get("size")) is int else None
        folder, new_name = selection.choose_place(
            destination, str(workspace.folder), single, total is not None
        )
        folder = resolve_safely(workspace, folder)
        if (inside := workspace.inside(folder)) is None:
            os.makedirs(folder, exist_ok=True)
        with Tree(folder if inside is None else str(workspace.root)) as tree:
            receiver = _Download(workspace, tree, inside or "", new_name, origins, literal=single)

            def note(batch: list[Outcome]) -> None:
                receiver.note(batch, copied)
                reporter.progress(f"Downloading {source}", receiver.bytes, total)

            with receiver.held:
                await receiver.receive(channel, note)
                note(await receiver.replace_held())
    return conclude(workspace, "downloaded", receiver.report, receiver.problems)


class _Download(Receiver):
    """A file of the workspace is replaced only at the end, once it is in a safety snapshot."""

    def __init__(
        self,
        workspace: Workspace,
        tree: Tree,
        folder: str,
        new_name: str | None,
        origins: dict[str, str | None],
        literal: bool,
    ) -> None:
        super().__init__(tree, self._locate)
        self.report, self.problems = TransferReport(), dict[str, str]()
        self.held = contextlib.ExitStack()
        self._workspace, self._rules = workspace, workspace.rules()
        self._folder, self._new_name, self._origins = folder, new_name, origins
        self._named = self._locate(next(iter(origins))) if literal else None
        self._replacements: list[tuple[Item, Draft]] = []
        self._stamps: dict[str, Stamp] = {}

    def may_compare(self, path: str) -> bool:
        return path == self._named  # The user named it. The sandbox chooses the others.

    def refusal(self, item: Item) -> str | None:
        inside = self._inside(item.path)
        if inside and self._rules.protects(inside):
            return "it would change Fabric's own files"
        if item.path == self._named:
            return None
        if is_control(self._sent_as(item.path)):
            return f"it is {CONTROL}"
        is_secret = inside and self._rules.why_not_sent(inside) == SECRET
        return f"it is {SECRET}" if is_secret else None

    def place(self, item: Item, draft: Draft | None) -> Outcome:
        if item.stamp:
            self._stamps[item.path] = item.stamp
        present = self.tree.stamp(item.path)
        if present and present.is_folder and draft is None:
            return Outcome(item.path, present)
        if draft is None or present is None or present.is_folder or self._inside(item.path) is None:
            return super().place(item, draft)
        if self.is_same(item, draft, present):
            return Outcome(item.path, present)
        draft.seal()
        self.hold_draft()
        self.held.callback(draft.discard)
        self._replacements.append((item, draft))
        return Outcome(item.path)

    async def replace_held(self) -> list[Outcome]:
        if not self._replacements:
            return []
        from fabric_kernel.snapshots import Store
        from fabric_kernel.workspace.capture import Archivist

        archivist = Archivist(self._workspace, Store())

        def replace(tree: Tree) -> list[Outcome]:
            inside = {item.path: self._inside(item.path) or "" for item, _ in self._replacements}
            _, saved = archivist.keep_safe(tree, inside.values(), "before a download")
            return [
                Outcome(item.path, draft.commit(item.path))
                if inside[item.path] in saved
                else Outcome(item.path, problem="the file that it would replace could not be saved first")
                for item, draft in self._replacements
            ]

        return await archivist.run(replace)

    def note(self, batch: list[Outcome], copied: Copied) -> None:
        here = os.path.join(self._workspace.folder, "")
        self.report.bytes = self.bytes
        for path, stamp, problem, _ in batch:
            if problem:
                self.problems[path] = problem
            elif stamp and not stamp.is_folder:
                self.report.paths.append(os.path.join(self.tree.root, path).removeprefix(here))
            if (
                stamp
                and (inside := self._inside(path))
                and inside == origin_of(self._origins, self._sent_as(path))
            ):
                copied[inside] = Transferred(self._stamps[path], stamp)

    def _locate(self, name: str) -> str:
        if name not in self._origins and "" not in self._origins:
            raise malformed("a file that was not asked for")
        return posixpath.join(self._folder, self._new_name or name)

    def _sent_as(self, path: str) -> str:
        path = path[len(self._folder) + bool(self._folder) :]
        return with_first(path, next(iter(self._origins))) if self._new_name else path

    def _inside(self, path: str) -> str | None:
        root, full = os.path.join(self._workspace.root, ""), os.path.join(self.tree.root, path)
        return full[len(root) :].replace(os.sep, "/") if full.startswith(root) else None


def _check_matches(source: str, names: list[str]) -> None:
    pattern = posixpath.basename(source.rstrip("/"))
    for name in names:
        if selection.means_contents(source):
            fits = not name
        else:
            visible = pattern.startswith(".") or not name.startswith(".")
            fits = "/" not in check_path(name) and (
                name == pattern or (visible and fnmatch.fnmatchcase(name, pattern))
            )
        if not fits:
            raise malformed("a file that was not asked for")
