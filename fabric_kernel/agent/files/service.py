"""The `files` service: the sandbox's half of sync, upload and download."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from fabric_kernel.agent.files.host_edits import HostEdits, remove_unchanged, rename_files
from fabric_kernel.agent.files.project_folder import free
from fabric_kernel.agent.files.watch import Watch, Watches
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.files import selection
from fabric_kernel.common.files.draft import Draft
from fabric_kernel.common.files.receiver import DISK_FULL, Item, Outcome, Receiver
from fabric_kernel.common.files.rules import Rules
from fabric_kernel.common.files.sender import Sender, Source, reason_of
from fabric_kernel.common.files.stamps import Stamp, parse_stamp
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.common.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent

_WHERE = "in the sandbox"


class _SharedUpload(Receiver):
    """In a shared folder the source may be the destination, and must not then look written."""

    def place(self, item: Item, draft: Draft | None) -> Outcome:
        present = self.tree.stamp(item.path)
        if present and self.is_same(item, draft, present):
            return Outcome(item.path, present)
        return super().place(item, draft)


class Service:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._root = agent.layout.workspace
        self._watches = Watches(agent.layout)

    @files_requests.watch.handler
    async def watch(self, channel: Channel, name: str, rules: dict[str, Any]) -> None:
        await Watch(self._agent.layout, Rules(self._root, **rules), channel, name, self._watches).run()

    @files_requests.link.handler
    async def link(self, channel: Channel, links: list[tuple[str, str]], sent: dict[str, Any]) -> None:
        places = {}
        for typed, destination in links:
            data = places[destination] = os.path.join(os.path.expanduser("~"), os.path.expanduser(typed))
            if not os.path.exists(data):
                raise selection.missing(typed, data, "on that machine to link")
        with Tree(self._root) as tree:
            await in_thread(remove_unchanged, tree, sent)
        for destination, data in places.items():
            path = os.path.join(self._root, destination)
            with _explained(destination):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                if os.path.islink(path):
                    if os.readlink(path) == data:
                        continue  # Another notebook of the project may be reading through it.
                    os.unlink(path)
                elif os.path.isdir(path):
                    os.rmdir(path)
                os.symlink(data, path)

    @files_requests.push.handler
    async def push(self, channel: Channel, watch: str, found_until: int) -> None:
        with Tree(self._root) as tree:
            await self._receive(channel, HostEdits(tree, found_until), self._watches.by_name.get(watch))

    @files_requests.rename.handler
    async def rename(
        self, channel: Channel, watch: str, renames: list[tuple[str, str, str]]
    ) -> dict[str, Any]:
        async with self._unwatched():
            with Tree(self._root) as tree:
                stamps = await in_thread(rename_files, tree, renames)
            if own := self._watches.by_name.get(watch):
                own.already_known(stamps)
        return stamps

    @files_requests.in_use.handler
    async def in_use(self, channel: Channel, paths: list[str]) -> list[str]:
        with Tree(self._root) as tree:
            return await in_thread(lambda: list(filter(tree.is_being_written, paths)))

    @files_requests.removed_on_purpose.handler
    async def removed_on_purpose(self, channel: Channel, paths: dict[str, Any]) -> list[str]:
        removals = self._watches.removals
        await in_thread(removals.refresh)
        return [path for path, stamp in paths.items() if removals.explain(path, Stamp(*stamp))]

    @files_requests.free.handler
    async def free(
        self, channel: Channel, folder: str, disk: str, at_home: dict[str, Any], dry_run: bool
    ) -> list[str]:
        return await in_thread(lambda: free(folder, disk, at_home, dry_run=dry_run))

    @files_requests.pull.handler
    async def pull(self, channel: Channel, paths: dict[str, Any], steady_only: bool) -> None:
        def wanted() -> Iterator[Source]:
            for path in paths:
                at_home = parse_stamp(paths[path])
                with contextlib.suppress(OSError):  # Sending it meets the same fault, and reports it.
                    if tree.stamp(path) == at_home:
                        continue
                yield Source(tree, path, path, at_home)

        # Between cells, a sync takes an open file as it is: nothing says that it will ever be closed.
        sender = Sender(steady_only=steady_only, whole_only=steady_only or bool(self._watches.in_cell))
        try:
            with Tree(self._root) as tree:
                await sender.send(channel, wanted())
        finally:
            self._watches.open_files.update(sender.open_files)
            for watch in self._watches.by_name.values() if sender.open_files else ():
                watch.wake()

    @files_requests.upload.handler
    async def upload(
        self, channel: Channel, destination: str | None, cwd: str | None, single: bool, file: bool
    ) -> None:
        folder, name = selection.choose_place(destination, self._folder(cwd), single, file)
        with _explained(folder):
            os.makedirs(folder, exist_ok=True)
            tree = Tree(folder)
        kind = _SharedUpload if self._agent.layout.local else Receiver
        with tree:
            shown = os.path.join(folder, "").removeprefix(os.path.join(self._folder(cwd), ""))
            await channel.send_json({"folder": shown, "inside": self._inside(folder), "name": name})
            await self._receive(channel, kind(tree, lambda sent: name or sent), None)

    @files_requests.download.handler
    async def download(self, channel: Channel, source: str, cwd: str | None) -> None:
        paths, is_glob = await in_thread(selection.find, source, self._folder(cwd), _WHERE)
        named = {"": paths[0]} if selection.means_contents(source) else selection.name_each(paths)
        inside = {name: self._inside(path) for name, path in named.items()}
        size = sum(os.path.getsize(path) for path in paths) if all(map(os.path.isfile, paths)) else None
        await channel.send_json({"inside": inside, "glob": is_glob, "size": size})
        found = (selection.sources_anywhere(path, name) for name, path in named.items())
        with _explained(source):
            await Sender().send(channel, itertools.chain.from_iterable(found))

    @files_requests.read.handler
    async def read(self, channel: Channel, path: str) -> None:
        real = self._existing(path)
        if not os.path.isfile(real):
            raise AgentError(f"'{path}' is not a file. Use list_files or download for a folder.", "usage")
        with _explained(path), open(real, "rb") as file:
            while data := await in_thread(file.read, 1 << 20):
                await channel.send(data)

    @files_requests.write.handler
    async def write(self, channel: Channel, path: str) -> None:
        real = os.path.realpath(self._path(path))
        if os.path.isdir(real) or selection.names_a_folder(path):
            raise AgentError(f"'{path}' is a folder. Give the name of a file.", "usage")
        folder, name = os.path.split(real)
        with _explained(path):
            os.makedirs(folder, exist_ok=True)
            with Tree(folder) as tree:
                present = tree.stamp(name)
                draft = Draft(tree, name, Stamp(present.mode if present else 0o644))
                try:
                    async for data in channel:
                        await in_thread(draft.write, data)
                    draft.commit(name)
                finally:
                    draft.discard()

    @files_requests.entries.handler
    async def entries(self, channel: Channel, path: str) -> list[files_requests.Entry]:
        real = self._existing(path)
        with _explained(path):
            return await in_thread(_entries, real)

    async def _receive(self, channel: Channel, receiver: Receiver, watch: Watch | None) -> None:
        count = 0

        def report(outcomes: list[Outcome]) -> None:
            nonlocal count
            count += len(outcomes)
            if watch:
                done = [each for each in outcomes if each.stamp or not (each.problem or each.conflict)]
                watch.already_known({each.path: each.stamp for each in done})
            if outcomes:
                channel.send_nowait(json.dumps(outcomes).encode())

        async with self._unwatched():
            await receiver.receive(channel, report)
            if watch:
                watch.push_ended(count)

    @contextlib.asynccontextmanager
    async def _unwatched(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as paused:
            for watch in list(self._watches.by_name.values()):
                await paused.enter_async_context(watch.lock)
            yield

    def _folder(self, cwd: str | None) -> str:
        return os.path.join(self._agent.folder, cwd or "").rstrip("/") or "/"

    def _path(self, path: str) -> str:
        return os.path.join(self._agent.folder, os.path.expanduser(path))

    def _existing(self, path: str) -> str:
        if not os.path.exists(real := self._path(path)):
            raise selection.missing(path, real, _WHERE)
        return real

    def _inside(self, path: str) -> str | None:
        relative = os.path.relpath(os.path.realpath(path), os.path.realpath(self._root))
        return None if relative.split("/")[0] == ".." else "" if relative == "." else relative


def _entries(folder: str) -> list[files_requests.Entry]:
    found: list[files_requests.Entry] = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        with contextlib.suppress(FileNotFoundError):  # It has just been removed.
            status, is_dir = entry.stat(follow_symlinks=os.path.exists(entry)), os.path.isdir(entry)
            size = 0 if is_dir else status.st_size
            found.append({"name": entry.name, "size": size, "modified": status.st_mtime, "is_dir": is_dir})
    return found


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            raise
        message = f"The sandbox can't use '{path}': {reason_of(error)}. Choose another path."
        raise AgentError(message, "transfer") from error
