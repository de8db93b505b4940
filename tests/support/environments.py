"""Real sandboxes for tests of packages, each with an index of its own and no other."""

import contextlib
import dataclasses
import itertools
import json
import subprocess

from fabric_kernel.config.target import Target
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.messages import execute_request
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.shell import in_shell
from tests.support.wheelhouse import Wheelhouse


class Listener(Reporter):
    def __init__(self):
        self.notices, self.steps = [], []

    def notice(self, text):
        self.notices.append(text)

    def progress(self, text, done=None, total=None):
        self.steps.append(text)


class Environment:
    def __init__(self, sandbox, index):
        self.sandbox, self.index, self.packages = sandbox, index, sandbox._parts.packages
        self.told, self.store = sandbox.session.reporter, sandbox.session.store

    async def run(self, code):
        """What the cell printed, then the name of its error, if any."""
        output = []
        reply = await self.sandbox.run_cell(execute_request(code), output.append)
        printed = "".join(json.loads(message.content).get("text", "") for message in output)
        return (printed + json.loads(reply.content).get("ename", "")).strip()

    async def shell(self, command):
        output = []
        await self.sandbox.run_command(in_shell(command), lambda _, data: output.append(data))
        return b"".join(output).decode().strip()

    async def install(self, *arguments):
        assert await self.shell(f"uv pip install -q {' '.join(map(str, arguments))}") == ""

    async def in_use(self, *modules):
        return await self.packages.in_use(list(modules), self.store)

    async def follow(self, wanted):
        return await self.packages.follow(wanted, self.store)

    async def stop(self):
        await self.sandbox.end(Reason.STOP)
        self.sandbox.session.close()


class Environments:
    """`host_index` is all that the host can download from."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._stack, self._numbers = folder, contextlib.ExitStack(), itertools.count()
        self._started = []
        self.host_index = self.new_index()
        self.host_index.use(monkeypatch)

    def new_index(self):
        return self._stack.enter_context(Wheelhouse(self.folder / f"index{next(self._numbers)}"))

    async def start(self, target="subprocess", workspace=None, index=None, **options):
        """In a new workspace, and so on a new layer, unless one is named."""
        index = index or self.new_index()
        target = Target(target) if isinstance(target, str) else target
        root = self.folder / (workspace or f"workspace{next(self._numbers)}")
        root.mkdir(exist_ok=True)
        target = dataclasses.replace(target, env=index.options, **options)
        started = Environment(await startup.create(HostSession(root, Listener()), target), index)
        self._started.append(started)
        return started

    async def stop(self, environment):
        self._started.remove(environment)
        await environment.stop()

    async def close(self):
        with self._stack:
            for environment in self._started:
                await environment.stop()


def bare_python(python, folder):
    """A Python that sees none of that one's packages."""
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    return str(folder / "bin" / "python")
