import asyncio
import contextlib
import dataclasses
import os
from pathlib import Path

import pytest

from fabric_kernel.agent.files.removal_log import RemovalLog
from fabric_kernel.common.layout import Layout
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.config.settings import Settings
from fabric_kernel.reporter import Reporter
from fabric_kernel.snapshots import Store
from fabric_kernel.workspace import Workspace, open_copy
from tests.support.agents import linked_agent


class Listener(Reporter):
    def __init__(self):
        self.notices = []

    def notice(self, text):
        self.notices.append(text)

    def said(self, *words):
        return sum(all(word in notice for word in words) for notice in self.notices)


class Folder:
    """A folder as a mapping from paths to text. `name/` is an empty folder, and `-> target` a link."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(exist_ok=True)

    def __truediv__(self, name):
        return self.path / name

    def write(self, files):
        for name, text in files.items():
            path = self.path / name
            (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
            if text.startswith("-> "):
                path.symlink_to(text[3:])
            elif not name.endswith("/"):
                path.write_text(text)

    def read(self):
        files = {}
        for parent, folders, names in os.walk(self.path):
            for path in (Path(parent, name) for name in folders + names):
                name = path.relative_to(self.path).as_posix()
                with contextlib.suppress(FileNotFoundError):
                    if path.is_symlink():
                        files[name] = f"-> {os.readlink(path)}"
                    elif path.is_file():
                        files[name] = path.read_text(errors="replace")
                    elif not any(path.iterdir()):
                        files[name + "/"] = ""
        return files


class Bench:
    """A workspace, and a real agent to copy it to."""

    def __init__(self, folder, stack):
        self.host, self.outside = Folder(folder / "project"), Folder(folder / "outside")
        self.user = Listener()
        self.workspace = self.new_kernel()
        self._folder, self._stack = folder, stack
        self._kernel = stack.enter_context(pytest.MonkeyPatch.context())

    def new_kernel(self, folder="", **arguments):
        self.workspace = Workspace(self.host.path, self.host / folder, Settings(), self.user, **arguments)
        return self.workspace

    def limit(self, **settings):
        self.workspace.settings = dataclasses.replace(self.workspace.settings, **settings)

    async def connect(self, shared=False, **arguments):
        self.machine = self._folder / f"machine-{os.urandom(2).hex()}"
        self.machine.mkdir()
        agent = linked_agent(self.machine, shared=self.host.path if shared else None, **arguments)
        self.link = await self._stack.enter_async_context(agent)
        self.box = Folder(self.link.workspace)
        self.shared = shared

    def open(self, links=()):
        folders = {"state_folder": self.machine / "state", "private": self.machine / "private"}
        self.copy = open_copy(
            self.workspace, self.link, shared=self.shared, links=links, reporter=self.user, **folders
        )
        self._stack.push_async_callback(self.copy.close)
        if not self.shared:
            self._note_removals_in_cells(self.copy)
        return self.copy

    def _note_removals_in_cells(self, copy):
        """While a cell runs, this process stands for the sandbox's kernel."""
        before_cell, after_cell = copy.before_cell, copy.after_cell

        async def begin(code=""):
            await before_cell(code)
            self._kernel.undo()
            for name, stand_in in self.removal_log().stand_ins().items():
                self._kernel.setattr(os, name, stand_in)

        def end():
            self._kernel.undo()
            after_cell()

        copy.before_cell, copy.after_cell = begin, end

    async def start(self, files=None, *, shared=False, links=(), **arguments):
        self.host.write(files or {})
        await self.connect(shared, **arguments)
        self.sent = await self.open(links).start()
        return self.copy

    @contextlib.asynccontextmanager
    async def cell(self):
        """Each round trip stands for the cell's request or reply, which keep their order with the rest."""
        await self.copy.before_cell()
        await self.link.call(files_requests.in_use, paths=[])
        yield self.box
        self.copy.after_cell()
        await self.link.call(files_requests.in_use, paths=[])

    def removal_log(self):
        """As the sandbox's kernel keeps it. `posix.unlink` goes past it, as a clean-up job does."""
        private = os.path.dirname(self.link.workspace)
        usual = Layout(self.link.workspace, private, *[""] * 4, local=False)
        return RemovalLog(getattr(self.link, "layout", usual))

    def recoverable(self, path):
        """Every version of `path` in a safety snapshot."""
        store = Store()
        manifests = [store.find(self.host.path, summary.id) for summary in store.list(self.host.path)]
        entries = [entry for manifest in manifests for entry in manifest.files if entry.path == path]
        return [b"".join(store.read(entry.chunks)).decode() for entry in entries]

    @staticmethod
    async def until(condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.02)


@pytest.fixture
async def bench(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        yield Bench(tmp_path.resolve(), stack)
