"""Copies what the user names from the host to a sandbox."""

from __future__ import annotations

import itertools
import os
import posixpath
import shlex
from collections.abc import Iterator

from fabric_kernel.common.files import selection
from fabric_kernel.common.files.credentials import has_secret_name
from fabric_kernel.common.files.receiver import Outcome
from fabric_kernel.common.files.rules import SECRET, Rules
from fabric_kernel.common.files.sender import Sender, Source
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.files.tree import Tree, check_path
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.link import Link
from fabric_kernel.reporter import Reporter
from fabric_kernel.workspace.push import push
from fabric_kernel.workspace.reports import Copied, Original, Transferred, TransferReport
from fabric_kernel.workspace.transfers import conclude, origin_of, parse_names, resolve_safely, with_first
from fabric_kernel.workspace.workspace import Workspace


async def upload(
    workspace: Workspace,
    link: Link,
    reporter: Reporter,
    source: str,
    destination: str,
    cwd: str | None,
    copied: Copied,
) -> TransferReport:
    paths, is_glob = await in_thread(selection.find, source, str(workspace.folder), "on this computer")
    contents = selection.means_contents(source)
    named = {"": paths[0]} if contents else selection.name_each(paths)
    real = {name: resolve_safely(workspace, path) for name, path in named.items()}
    total = sum(map(os.path.getsize, paths)) if all(map(os.path.isfile, paths)) else None
    sender = Sender(on_progress=lambda done: reporter.progress(f"Uploading {source}", done, total))
    report, problems = TransferReport(), dict[str, str]()
    held: dict[str, str] = {}
    single, is_file = not is_glob and not contents, total is not None
    with link.channel(
        files_requests.upload, destination=destination, cwd=cwd, single=single, file=is_file
    ) as channel:
        sources = (
            _host_sources(workspace, path, name, held, is_named=not is_glob) for name, path in real.items()
        )
        place = parse_names(await channel.receive_json())
        folder, inside, new_name = place.get("folder") or "", place.get("inside"), place.get("name")
        origins = {name: workspace.inside(path) for name, path in real.items()}

        def note(batch: list[Outcome]) -> None:
            for path, stamp, problem, _ in batch:
                if problem:
                    problems[path] = problem
                elif stamp and not stamp.is_folder:
                    report.paths.append(posixpath.join(folder, path))
                if stamp and inside is not None:
                    sent = with_first(path, next(iter(named))) if new_name else path
                    arrived = check_path(posixpath.join(inside, path))
                    ours = sender.stamps.get(sent)
                    if origin_of(origins, sent) == arrived:
                        copied[arrived] = Transferred(stamp, ours)
                    else:
                        far = origin_of(real, sent) if ours and ours.is_file else None
                        copied[arrived] = Transferred(
                            stamp, None, Original(far, ours) if far and ours else None
                        )

        await push(channel, sender, itertools.chain.from_iterable(sources), note)
    for name, path in held.items():
        name = with_first(name, new_name) if new_name else name
        there = posixpath.join(folder, name)
        if inside is not None:
            there = posixpath.relpath(posixpath.join(inside, name), workspace.relative_folder)
        problems[name] = _how_to_upload(workspace, path, there)
    report.bytes = sender.bytes
    return conclude(workspace, "uploaded", report, problems)


def _host_sources(
    workspace: Workspace, real: str, name: str, held: dict[str, str], *, is_named: bool
) -> Iterator[Source]:
    """What is at `real`. Credentials that neither the user nor a `!` line names are put in `held` instead."""
    inside = workspace.inside(real)
    folder, top = os.path.split(real) if inside is None else (str(workspace.root), inside)
    hidden = {os.path.relpath(path, folder).replace(os.sep, "/") for path in workspace.hidden_paths()}
    rules, cut = Rules(folder) if inside is None else workspace.rules(), len(top) + bool(top)
    wants_secrets = is_named and has_secret_name(os.path.basename(real).lower(), True)

    def is_secret(path: str, is_folder: bool) -> bool:
        if rules.names_a_secret(path, is_folder):
            return True
        try:
            is_file = (stamp := tree.stamp(path)) is not None and stamp.is_file
            return is_file and rules.withholds(path, tree.start_of(path))
        except OSError:
            return False  # The sender meets the same error, and reports it.

    def include(path: str, is_folder: bool) -> bool:
        if path not in hidden and (wants_secrets or not is_secret(path, is_folder)):
            return True
        held[posixpath.join(name, path[cut:]).rstrip("/")] = os.path.join(folder, path)
        return False

    with Tree(folder) as tree:
        if is_named or include(top, os.path.isdir(real)):
            yield from selection.sources(tree, top, name, include)


def _how_to_upload(workspace: Workspace, source: str, destination: str) -> str:
    if workspace.inside(source) is not None:
        source = os.path.relpath(source, workspace.folder)
    if os.path.isdir(workspace.folder / source):
        destination = (posixpath.dirname(destination) or ".") + "/"
    return f"it is {SECRET}; `%fabric upload {shlex.join([source, destination])}` sends it"
