"""One cluster: a scheduler in the notebook's kernel, and a group of workers for each target."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from fabric_kernel.cluster.group import Group
from fabric_kernel.cluster.members import Members
from fabric_kernel.cluster.relay import Relay
from fabric_kernel.cluster.scheduler import SchedulerLine, start_scheduler
from fabric_kernel.cluster.supplies import Supplies
from fabric_kernel.cluster.upkeep import Upkeep
from fabric_kernel.cluster.worker import Hub
from fabric_kernel.common.requests.cluster import News
from fabric_kernel.config.target import Target
from fabric_kernel.errors import TrustError
from fabric_kernel.events import Event
from fabric_kernel.providers.registry import load_provider
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import ON_HOST, Runtime
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import Tasks, cancel


class Cluster:
    scheduler: SchedulerLine

    def __init__(self, session: HostSession, notebook: Runtime) -> None:
        self.notebook = notebook
        self.groups: dict[Target, Group] = {}
        self.on_over: Event[[str]] = Event()
        """Gets why the cluster can't go on. Its owner then calls `end`."""
        self.is_trusted = False
        """The user lets code from isolated sandboxes run on this computer."""
        self._session, self._tasks = session, Tasks(session.reporter)
        self._members, self._relay = Members(), Relay(session.reporter)
        self._undo = contextlib.AsyncExitStack()
        self._running: list[asyncio.Task[None]] = []

    @property
    def sandboxes(self) -> list[LiveSandbox]:
        """The workers'."""
        return [each.sandbox for group in self.groups.values() for each in group.workers if each.sandbox]

    def check_trust(self, *more: Target) -> None:
        """Dask's members send each other code, so what one can do, all can."""
        targets = [*more, *(group.target for group in self.groups.values() if group.workers or group.resting)]
        on_host = ON_HOST & {self.notebook.label, *(target.provider for target in targets)}
        isolated = self.notebook.untrusted or any(load_provider(each.provider).isolated for each in targets)
        if on_host and isolated and not self.is_trusted:
            raise TrustError(
                "The members of a cluster run each other's code, so an isolated sandbox could run any code "
                f"as you on {min(on_host)}. Add --trust if you trust all that runs there, or keep the "
                "notebook and all workers on isolated targets."
            )

    async def start(self, idle_limit: Callable[[LiveSandbox], float | None]) -> None:
        """The scheduler, with no workers yet. Call `end` even if this fails."""
        session, notebook = self._session, self.notebook
        if isinstance(notebook, LiveSandbox):
            home = notebook
            self._undo.callback(home.on_distrust.subscribe(self._spread_distrust))
        else:  # The extension's shell has no agent to carry its connections, so it borrows one.
            home = await startup.create(session, Target("subprocess"), kernel=False)
            self._undo.push_async_callback(home.discard)
        self._undo.push_async_callback(self._relay.remove, home)
        await self._relay.add(home)
        started = await start_scheduler(notebook, home, self._members.describe(home))
        self.scheduler = SchedulerLine(home, started)
        self._undo.callback(self.scheduler.close)
        self._supplies = Supplies(notebook, home, session.reporter)
        self._supplies.imports_changed(started["modules"])
        self._hub = Hub(session, self._tasks, self.scheduler, self._relay, notebook.python, self._admit)
        self._upkeep = Upkeep(self._hub, self.groups.values(), idle_limit, home)
        self._running.append(self._tasks.start(self._hear(), "Listening to Dask's scheduler"))
        with session.reporter.quietly():
            self._running.append(self._tasks.start(self._keep_up(), "Watching the cluster's time"))

    async def resize(self, target: Target, count: int, threads: int | None) -> None:
        group = self.groups.setdefault(target, Group(self._hub, self._members, target))
        try:
            await group.resize(count, threads)
        finally:
            self._upkeep.note_use()
            if not group.workers:
                del self.groups[target]

    async def end(self) -> None:
        await cancel(*self._running)
        stopping = [each.stop() for group in self.groups.values() for each in group.workers]
        await asyncio.gather(self._undo.aclose(), *stopping)
        await self._tasks.wait()

    async def _admit(self, sandbox: LiveSandbox) -> None:
        self._session.reporter.progress(f"Starting Dask's workers on {sandbox.label}")
        if sandbox.untrusted:
            self.notebook.distrust()
        self._spread_distrust()
        await self._supplies.install(sandbox)
        await self._relay.add(sandbox)
        if self._supplies.is_apart(sandbox):
            self.scheduler.order("sync")

    def _spread_distrust(self) -> None:
        try:
            self.check_trust()
        except TrustError:
            self._relay.cut()
            self.on_over.emit("untrusted state came into the notebook, and its workers run on this computer")
        if self.notebook.untrusted or any(sandbox.untrusted for sandbox in self.sandboxes):
            for sandbox in self.sandboxes:
                sandbox.distrust()

    async def _keep_up(self) -> None:
        self.on_over.emit(await self._upkeep.run())

    async def _hear(self) -> None:
        submissions, supplying = 0, None
        try:
            while news := await self.scheduler.hear():
                if news["submissions"] != submissions:
                    submissions = news["submissions"]
                    self._upkeep.note_use()
                    for group in self.groups.values():
                        group.wake()
                if news["event"] in ("submits", "has results") and (supplying is None or supplying.done()):
                    supplying = self._tasks.start(self._supply(news), "Supplying the cluster")
        finally:
            await cancel(supplying)
        self.on_over.emit("its scheduler or the kernel around it has ended")

    async def _supply(self, news: News) -> None:
        try:
            if news["modules"] is not None:
                self._supplies.imports_changed(news["modules"])
                await self._supplies.update_packages(self.sandboxes)
            move = self._supplies.send_files if news["event"] == "submits" else self._supplies.fetch_files
            await move(self.sandboxes)
        finally:
            self.scheduler.order("go on")
