"""`upload` and `download`."""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import os
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from fabric_kernel.agent.files import selection
from fabric_kernel.agent.files.receiving import Item, Outcome, Receiver
from fabric_kernel.agent.files.rules import CONTROL, SECRET, Rules, is_control
from fabric_kernel.agent.files.sending import Sender, Source
from fabric_kernel.agent.files.stamps import Stamp, malformed
from fabric_kernel.agent.files.threads import in_thread
from fabric_kernel.agent.files.tree import Draft, Tree, check_path
from fabric_kernel.errors import TransferError, TrustError
from fabric_kernel.workspace.copy import Copy
from fabric_kernel.workspace.outgoing import outcomes, send_all
from fabric_kernel.workspace.reports import Copied, Original, Transferred, TransferReport, printable, skipped
from fabric_kernel.workspace.workspace import Workspace


async def upload(
    copy: Copy, source: str, destination: str, cwd: str | None, copied: Copied
) -> TransferReport:
    workspace = copy.workspace
    paths, is_glob = await in_thread(selection.find, source, str(workspace.folder), "on this computer")
    contents = selection.means_contents(source)
    named = {"": paths[0]} if contents else selection.name_each(paths)
    real = {name: _resolve(workspace, path) for name, path in named.items()}
    total = sum(map(os.path.getsize, paths)) if all(map(os.path.isfile, paths)) else None
    sender = Sender(on_progress=lambda done: copy.reporter.progress(f"Uploading {source}", done, total))
    report, problems = TransferReport(), dict[str, str]()
    request = {
        "destination": destination,
        "cwd": cwd,
        "single": not is_glob and not contents,
        "file": total is not None,
    }
    with copy.link.channel("files.upload", **request) as channel:
        sources = (_host_sources(workspace, path, name, problems) for name, path in real.items())
        await send_all(channel, sender, itertools.chain.from_iterable(sources))
        place = _strings(await channel.receive_json())
        folder, inside, new_name = place.get("folder") or "", place.get("inside"), place.get("name")
        origins = {name: workspace.inside(path) for name, path in real.items()}
        async for batch in outcomes(channel):
            for path, stamp, problem, _ in batch:
                if problem:
                    problems[path] = problem
                elif stamp and not stamp.is_folder:
                    report.paths.append(posixpath.join(folder, path))
                if stamp and inside is not None:
                    sent = _with_first(path, next(iter(named))) if new_name else path
                    arrived = check_path(posixpath.join(inside, path))
                    ours = sender.stamps.get(sent)
                    if _origin(origins, sent) == arrived:
                        copied[arrived] = Transferred(stamp, ours)
                    else:
                        far = _origin(real, sent) if ours and ours.is_file else None
                        copied[arrived] = Transferred(
                            stamp, None, Original(far, ours) if far and ours else None
                        )
    report.bytes = sender.bytes
    return _conclude(copy, "uploaded", report, problems)


async def download(
    copy: Copy, source: str, destination: str, cwd: str | None, copied: Copied
) -> TransferReport:
    workspace = copy.workspace
    with copy.link.channel("files.download", source=source, cwd=cwd) as channel:
        found = await channel.receive_json()
        origins = _strings(found.get("inside") if type(found) is dict else None)
        _check_matches(source, list(origins))
        single = (
            len(origins) == 1 and "" not in origins and not (found.get("glob") and selection.is_glob(source))
        )
        total = found.get("size") if type(found.get("size")) is int else None
        folder, new_name = selection.choose_place(
            destination, str(workspace.folder), single, total is not None
        )
        folder = _resolve(workspace, folder)
        if (inside := workspace.inside(folder)) is None:
            os.makedirs(folder, exist_ok=True)
        with Tree(folder if inside is None else str(workspace.root)) as tree:
            receiver = _Download(workspace, tree, inside or "", new_name, origins, literal=single)

            def note(batch: list[Outcome]) -> None:
                receiver.note(batch, copied)
                copy.reporter.progress(f"Downloading {source}", receiver.bytes, total)

            with receiver.held:
                await receiver.receive(channel, note)
                note(await receiver.replace_held())
    return _conclude(copy, "downloaded", receiver.report, receiver.problems)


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
                and inside == _origin(self._origins, self._sent_as(path))
            ):
                copied[inside] = Transferred(self._stamps[path], stamp)

    def _locate(self, name: str) -> str:
        if name not in self._origins and "" not in self._origins:
            raise malformed("a file that was not asked for")
        return posixpath.join(self._folder, self._new_name or name)

    def _sent_as(self, path: str) -> str:
        path = path[len(self._folder) + bool(self._folder) :]
        return _with_first(path, next(iter(self._origins))) if self._new_name else path

    def _inside(self, path: str) -> str | None:
        root, full = os.path.join(self._workspace.root, ""), os.path.join(self.tree.root, path)
        return full[len(root) :].replace(os.sep, "/") if full.startswith(root) else None


def _resolve(workspace: Workspace, path: str) -> str:
    """A sandbox may have made any link in the workspace, so one that leads out is not followed."""
    real = os.path.realpath(path)
    if workspace.inside(path) is not None and workspace.inside(real) is None:
        typed = printable(os.path.relpath(path, workspace.folder))
        raise TrustError(
            f"{typed} leads out of the workspace through a link. "
            f"If you mean {printable(real)}, name it by that path."
        )
    return real


def _host_sources(workspace: Workspace, real: str, name: str, problems: dict[str, str]) -> Iterator[Source]:
    inside = workspace.inside(real)
    folder, top = os.path.split(real) if inside is None else (str(workspace.root), inside)
    hidden = {os.path.relpath(path, folder).replace(os.sep, "/") for path in workspace.hidden_paths()}
    defaults, cut = Rules(real), len(top) + bool(top)

    def include(path: str, is_folder: bool) -> bool:
        if path not in hidden and defaults.why_not_sent(path[cut:], is_folder) != SECRET:
            return True
        problems[posixpath.join(name, path[cut:])] = f"it is {SECRET}, which goes only when it is named"
        return False

    with Tree(folder) as tree:
        yield from selection.sources(tree, top, name, include)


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


def _strings(value: Any) -> dict[str, str | None]:
    if (
        type(value) is not dict
        or not value
        or any(v is not None and type(v) is not str for v in value.values())
    ):
        raise malformed("an answer")
    return value


def _with_first(path: str, name: str) -> str:
    _, slash, rest = path.partition("/")
    return name + slash + rest


def _origin(origins: Mapping[str, str | None], sent: str) -> str | None:
    """Where a file came from, given that of each thing that the user named."""
    first, _, rest = ("", "", sent) if "" in origins else sent.partition("/")
    top = origins.get(first)
    return None if top is None else "/".join(filter(None, (top, rest)))


def _conclude(copy: Copy, verb: str, report: TransferReport, problems: dict[str, str]) -> TransferReport:
    if problems and not report.paths:
        path, problem = min(problems.items())
        raise TransferError(f"{printable(path)} was not {verb}: {printable(problem)}. Name another path.")
    copy.workspace.notices.problems(f"Not {verb}", problems)
    report.paths.sort()
    report.skipped = skipped(problems)
    return report
