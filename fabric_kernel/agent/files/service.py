"""The `files` service: the sandbox's half of sync, upload and download."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fabric_kernel.agent.files.watch import Watch
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.files import selection
from fabric_kernel.common.files.receiver import DISK_FULL, Item, Outcome, Receiver
from fabric_kernel.common.files.rules import Rules
from fabric_kernel.common.files.sender import Sender, Source, reason_of
from fabric_kernel.common.files.stamps import Stamp, parse_stamp
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.files.tree import Draft, Tree
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.common.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent

_WHERE = "in the sandbox"


class _HostEdits(Receiver):
    """The host's version takes the name. A version that the host has not seen moves aside."""

    def place(self, item: Item, draft: Draft | None) -> Outcome:
        present = self.tree.stamp(item.path)
        if present is None or (present == item.expected and (item.stamp is None or not present.is_folder)):
            return self.overwrite(item, draft, present)
        if item.stamp is None:
            return Outcome(item.path, conflict=item.path)
        if self.is_same(item, draft, present):
            new_mode = present.is_folder and item.stamp != item.expected
            return super().place(item, None) if new_mode else Outcome(item.path, present)
        if present.is_folder and self.tree.remove(item.path):
            return super().place(item, draft)
        aside = self.conflict_name(item.path)
        self.tree.rename(item.path, aside)
        return super().place(item, draft)._replace(conflict=aside)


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
        self._watches: dict[str, Watch] = {}

    @files_requests.watch.handler
    async def watch(self, channel: Channel, name: str, rules: dict[str, Any]) -> None:
        watch = self._watches[name] = Watch(self._root, Rules(self._root, **rules), channel)
        try:
            await watch.run()
        finally:
            del self._watches[name]

    @files_requests.link.handler
    async def link(self, channel: Channel, links: list[tuple[str, str]]) -> None:
        for typed, destination in links:
            data, path = os.path.expanduser(typed), os.path.join(self._root, destination)
            data = os.path.join(os.path.expanduser("~"), data)
            if not os.path.exists(data):
                raise selection.missing(typed, data, "on that machine to link")
            with _explained(destination):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                if os.path.islink(path):
                    os.unlink(path)
                elif os.path.isdir(path):
                    os.rmdir(path)
                os.symlink(data, path)

    @files_requests.push.handler
    async def push(self, channel: Channel, watch: str) -> None:
        with Tree(self._root) as tree:
            await self._receive(channel, _HostEdits(tree), self._watches.get(watch))

    @files_requests.pull.handler
    async def pull(self, channel: Channel, paths: dict[str, Any], steady_only: bool) -> None:

        def differs(path: str) -> bool:
            with contextlib.suppress(OSError):
                return tree.stamp(path) != parse_stamp(paths[path])
            return True

        with Tree(self._root) as tree:
            sources = (Source(tree, path, path) for path in paths if differs(path))
            await Sender(steady_only=steady_only).send(channel, sources)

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
                draft = tree.draft(name, Stamp(present.mode if present else 0o644))
                try:
                    async for data in channel:
                        await in_thread(draft.write, data)
                    draft.commit(name)
                finally:
                    draft.discard()

    @files_requests.names.handler
    async def names(self, channel: Channel, path: str) -> list[str]:
        real = self._existing(path)
        with _explained(path):
            return sorted(await in_thread(os.listdir, real))

    async def _receive(self, channel: Channel, receiver: Receiver, watch: Watch | None) -> None:
        def report(outcomes: list[Outcome]) -> None:
            if watch:
                watch.already_known({done.path: done.stamp for done in outcomes if done.stamp})
            if outcomes:
                channel.send_nowait(json.dumps(outcomes).encode())

        async with contextlib.AsyncExitStack() as paused:
            for other in list(self._watches.values()):
                await paused.enter_async_context(other.lock)
            await receiver.receive(channel, report)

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


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            raise
        message = f"The sandbox can't use '{path}': {reason_of(error)}. Choose another path."
        raise AgentError(message, "transfer") from error
