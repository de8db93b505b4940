"""Which sandbox is current, and the turns that cells take in it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any

from fabric_kernel.config.target import Target
from fabric_kernel.errors import DetachedError, FabricError, KernelDiedError, SandboxGoneError
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime import ending
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message
from fabric_kernel.sandbox.runtime import Runtime
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import cancel
from fabric_kernel.supervisor import recovery
from fabric_kernel.supervisor.autosave import Autosaver
from fabric_kernel.supervisor.frontend import Frontend, LinkNews
from fabric_kernel.supervisor.history import History, Step
from fabric_kernel.supervisor.upkeep import Upkeep

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest
    from fabric_kernel.supervisor.bursts import Bursts
    from fabric_kernel.supervisor.forwards import Forwards

_LAST_SAVE_SECONDS = 0.8


class Supervisor:
    """A door runs each cell, with its `%fabric` lines, inside one `turn`. Turns never overlap."""

    def __init__(self, session: HostSession, frontend: Frontend, host: Runtime | None = None) -> None:
        """`host` is the extension's own shell, where cells run while there is no sandbox."""
        self.session, self.frontend, self.host = session, frontend, host
        self.sandbox: LiveSandbox | None = None
        self.absence: recovery.Absence | None = None
        """Why there is no sandbox, where the next cell should not simply start one."""
        self.start_problem: FabricError | None = None
        self.has_started = False
        self.cell = 0
        """The number of the cell whose turn it is, or was last."""
        self.in_turn = False
        self.last_active = time.time()
        self.history = History()
        self.autosaver = Autosaver(session, self.history)
        self.autosaver.runtime = host
        self.on_new_kernel: list[Callable[[LiveSandbox], Awaitable[None]]] = []
        """Awaited before a cell runs in a kernel process that is new to this notebook."""
        self.on_close: list[Callable[[], Awaitable[object]]] = []
        self._upkeep = Upkeep(self)
        self._starting: asyncio.Task[None] | None = None
        self._background: set[asyncio.Task[None]] = set()
        self._ran_code = False
        self._link_news = LinkNews(session.reporter)

    @property
    def current(self) -> Runtime | None:
        return self.sandbox or self.host

    @functools.cached_property
    def bursts(self) -> Bursts:
        from fabric_kernel.supervisor.bursts import Bursts

        return Bursts(self)

    @functools.cached_property
    def forwards(self) -> Forwards:
        from fabric_kernel.supervisor.forwards import Forwards

        return Forwards(self)

    def start_early(self, launched: startup.Launch | None) -> None:
        """Start a local sandbox now. One that costs money or may ask for a password waits for a cell."""
        creating = launched and asyncio.create_task(launched)
        self._starting = asyncio.create_task(self._start_if_local(creating))

    async def started(self) -> LiveSandbox | None:
        """The current sandbox, once a start that is under way has ended. It starts none."""
        if self._starting:
            await asyncio.wait([self._starting])
            self._starting = None
        return self.sandbox

    async def ready(self) -> Runtime:
        """Where cells run, started or recovered if need be."""
        await self.started()
        if self.sandbox is None and self.absence:
            await self.absence.resolve(self)
        if self.sandbox is None and self.host:
            return self.host
        sandbox = self.sandbox or await self._start(await self.session.starting_target())
        if sandbox.link.trouble:
            await sandbox.link.until_up()  # A cell that is interrupted meanwhile must never run.
        if not sandbox.kernel.running:
            await recovery.after_crash(self, sandbox)
        return sandbox

    @contextlib.asynccontextmanager
    async def turn(
        self, cell: int, *, queued: bool = False, save_first: bool = False, has_code: bool = True
    ) -> AsyncIterator[None]:
        """`queued`: it was waiting when the one before ended. `save_first`: an `undo` will come back here."""
        self.in_turn, self._ran_code = True, False
        self._link_news.begin_cell()
        self._upkeep.give_way()
        try:
            self._on_link_change()
            await self.autosaver.before_cell(queued=queued, save_first=save_first, has_code=has_code)
            self.cell = cell
            yield
        except SandboxGoneError as error:
            raise self.explain(error) from None
        except DetachedError:
            if not isinstance(self.absence, recovery.Detached):
                raise
            raise DetachedError(self.absence.describe(self)) from None
        finally:
            self.in_turn, self.last_active = False, time.time()
            self.autosaver.when_idle()

    def code_begins(self) -> None:
        """The user's code is about to run in this turn, so `undo` can come back to here."""
        if self._ran_code:
            self.autosaver.forget(self.history.present)
        else:
            self.history.push(Step(self.cell))
        self._ran_code = True
        self.autosaver.changed()

    async def run(self, sandbox: LiveSandbox, request: Message) -> Message:
        """Run an `execute_request` of the user's in `sandbox`, which is `ready` and has its files."""
        self.code_begins()
        started = time.monotonic()
        try:
            return await sandbox.kernel.request(request)
        except KernelDiedError as error:
            raise KernelDiedError(f"{error} {recovery.outlook(self)}") from None
        finally:
            self.autosaver.changed(time.monotonic() - started)

    def touched(self, *, may_change: bool) -> None:
        """Something other than a cell, such as a widget, is about to use the kernel."""
        self.last_active = time.time()
        self._upkeep.give_way()
        if may_change and not self.history.present.blank:
            self.autosaver.changed()
        if not self.in_turn:
            self.autosaver.give_way()
            self.autosaver.when_idle()

    async def switch(
        self, sandbox: LiveSandbox | None, step: Step | None, *, keep_old: float | None = None
    ) -> None:
        """Make `sandbox` current, with the state of `step`, then end the sandbox that was.

        Without `step`, the history stays as it is. With `keep_old`, the old one runs on for that long.
        """
        old = self.drop()
        self.sandbox, self.absence, self.start_problem, self.has_started = sandbox, None, None, True
        self.replaced(step)
        self.autosaver.move_to(self.current)
        retiring = old and self.in_background(ending.retire(old, keep_old))
        if sandbox:
            sandbox.kernel.on_end = lambda error: self._on_kernel_end(sandbox, error)
            sandbox.link.on_change = self._on_link_change
            sandbox.kernel.listen(self.frontend.relay)
            self._upkeep.watch(sandbox)
        try:
            if sandbox:
                await self.welcome(sandbox)
            if retiring:
                await asyncio.wait([retiring])
        except asyncio.CancelledError:
            if not old:
                raise
            # The move is made. To fail now would tell the user that they are where they were.

    async def settled(self) -> None:
        """Wait for the sandboxes that are being ended in the background."""
        if self._background:
            await asyncio.wait(self._background)

    def replaced(self, step: Step | None) -> None:
        """The variables are now those of `step`, or of the history's present."""
        if step:
            self.history.push(step)
        self._ran_code = False
        self.autosaver.unchanged()

    def saved_as(self, manifest: Manifest) -> None:
        """The present state is in this snapshot too, so `undo` and recovery can go back to it."""
        self.history.present.snapshot_id = manifest.id

    def drop(self) -> LiveSandbox | None:
        """Stop treating the current sandbox as current, and return it."""
        old, self.sandbox = self.sandbox, None
        if old:
            old.kernel.on_end = lambda error: None
            old.kernel.listen(lambda message: None)
            old.link.on_change = lambda: None
            self._upkeep.watch(None)
            self.autosaver.move_to(None)
            self.frontend.kernel_changed()
        return old

    async def welcome(self, sandbox: LiveSandbox) -> None:
        self.autosaver.is_warm = False
        for greet in self.on_new_kernel:
            await greet(sandbox)

    def explain(self, error: SandboxGoneError) -> FabricError:
        """`error`, with the way on if it is the current sandbox that has gone."""
        gone = self.absence
        return gone.error(self) if isinstance(gone, recovery.Gone) and gone.cause is error else error

    def in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Work that an interrupt does not cancel."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def close(self) -> None:
        """End the sandbox. If this is cut short, or the process dies, its watchdog does the rest."""
        await cancel(self._starting)
        sandbox = self.sandbox
        busy = bool(sandbox and sandbox.kernel.is_busy)
        if not busy:
            await self.autosaver.finish(_LAST_SAVE_SECONDS)
        self.drop()
        jobs = [close() for close in self.on_close]
        if sandbox:
            jobs.append(
                ending.leave(sandbox) if busy and sandbox.target.keep_running else ending.retire(sandbox)
            )
        await asyncio.gather(*jobs, *self._background, return_exceptions=True)
        self.session.close()

    async def _start_if_local(self, creating: Awaitable[LiveSandbox] | None) -> None:
        with contextlib.suppress(FabricError):  # The first cell meets it again, and can show it.
            if creating:
                await self._take_up(creating)
            elif startup.check_target(self.session, target := await self.session.starting_target()).local:
                await self._start(target)

    async def _start(self, target: Target) -> LiveSandbox:
        if self.has_started:
            self.session.reporter.notice(f"Starting a new sandbox on {target.label}, with no variables.")
        return await self._take_up(startup.create(self.session, target))

    async def _take_up(self, creating: Awaitable[LiveSandbox]) -> LiveSandbox:
        try:
            sandbox = await creating
        except FabricError as error:
            self.start_problem = error
            raise
        await self.switch(sandbox, Step(self.cell, blank=True) if self.has_started else None)
        return sandbox

    def _on_kernel_end(self, sandbox: LiveSandbox, error: FabricError) -> None:
        if isinstance(error, KernelDiedError):
            self.frontend.kernel_changed()
            return
        self.drop()
        if isinstance(error, DetachedError):
            self.absence = recovery.Detached(sandbox.id)
        else:
            self.absence = recovery.Gone(sandbox.target, error)
        self.in_background(ending.leave(sandbox))

    def _on_link_change(self) -> None:
        self._link_news.tell(self.sandbox.link if self.sandbox else None, in_cell=self.in_turn)
