"""Which sandbox is current, and the turns that cells take in it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

from fabric_kernel.config.target import Target
from fabric_kernel.errors import DetachedError, FabricError, KernelDiedError, SandboxGoneError
from fabric_kernel.events import AwaitedEvent, Event
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.hints import Hints
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message
from fabric_kernel.sandbox.phase import Phase
from fabric_kernel.sandbox.recorded import last_snapshot
from fabric_kernel.sandbox.runtime import Runtime
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import Tasks, cancel
from fabric_kernel.supervisor import recovery
from fabric_kernel.supervisor.absence import Absence, Detached, Gone, Parked
from fabric_kernel.supervisor.activity import Activity
from fabric_kernel.supervisor.autosave import Autosaver
from fabric_kernel.supervisor.frontend import Frontend, LinkNews
from fabric_kernel.supervisor.history import History, Step
from fabric_kernel.supervisor.previous import Previous, find_previous
from fabric_kernel.supervisor.upkeep import Upkeep

if TYPE_CHECKING:
    from fabric_kernel.jobs.jobs import Jobs
    from fabric_kernel.snapshots import Manifest
    from fabric_kernel.supervisor.bursts import Bursts
    from fabric_kernel.supervisor.clusters import Clusters
    from fabric_kernel.supervisor.forwards import Forwards
    from fabric_kernel.supervisor.head_start import HeadStart
    from fabric_kernel.supervisor.prepared import Prepared


class Supervisor:
    """A frontend runs each cell, with its `%fabric` lines, inside one `turn`. Turns never overlap."""

    def __init__(self, session: HostSession, frontend: Frontend, host: Runtime | None = None) -> None:
        """`host` is the extension's own shell, where cells run while there is no sandbox."""
        self.session, self.frontend, self.host = session, frontend, host
        self.tasks = Tasks(session.reporter)
        """Owns work that an interrupt does not cancel."""
        self.activity = Activity(session.clock)
        self.history = History(blank=host is None)
        self.on_switch: Event[[Runtime | None]] = Event()
        """Gets where cells run from now on, or None while they can run nowhere."""
        self.after_switch: AwaitedEvent[[]] = AwaitedEvent()
        """Awaited once the sandbox that cells have left has ended too."""
        self.on_new_kernel: AwaitedEvent[[LiveSandbox]] = AwaitedEvent()
        """Awaited before a cell runs in a kernel process that is new to this notebook."""
        self.prepared: dict[Target, Prepared] = {}
        self._sandbox: LiveSandbox | None = None
        self._subscriptions = contextlib.ExitStack()
        self._absence: Absence | None = None
        self._start_problem: FabricError | None = None
        self._starting: asyncio.Task[None] | None = None
        self._previous: asyncio.Task[Previous | None] | None = None
        self._endings = Tasks(session.reporter)
        self._cell = 0
        self._has_started = self._ran_code = self._is_detaching = False
        self._link_news = LinkNews(session.reporter)
        self._on_close: AwaitedEvent[[]] = AwaitedEvent()
        self.autosaver = Autosaver(session, self.history, self.tasks)
        self.on_switch.subscribe(self.autosaver.move_to)
        self.on_switch.subscribe(Upkeep(self.activity, self.history, self.tasks, self._retire).watch)

    @property
    def sandbox(self) -> LiveSandbox | None:
        return self._sandbox

    @property
    def current(self) -> Runtime | None:
        return self._sandbox or self.host

    @property
    def absence(self) -> Absence | None:
        return self._absence

    @property
    def problem(self) -> str | None:
        """Why there is no sandbox, and the way on."""
        if self._absence:
            return self._absence.describe(self.history)
        return str(self._start_problem) if self._start_problem else None

    @property
    def has_started(self) -> bool:
        return self._has_started

    @property
    def cell(self) -> int:
        """The number of the cell whose turn it is, or was last."""
        return self._cell

    @functools.cached_property
    def bursts(self) -> Bursts:
        from fabric_kernel.supervisor.bursts import Bursts

        bursts = Bursts(self.session, self.frontend.relay, self._endings)
        self._on_close.subscribe(bursts.stop)
        return bursts

    @functools.cached_property
    def forwards(self) -> Forwards:
        from fabric_kernel.supervisor.forwards import Forwards

        forwards = Forwards(self.session.reporter, self.activity, None if self._absence else self.current)
        self.on_switch.subscribe(forwards.lead_to)
        self.after_switch.subscribe(forwards.follow)
        self._on_close.subscribe(forwards.close)
        return forwards

    def prepare(self, target: Target, *, trust: bool) -> Prepared:
        """The one for this target, which is new unless one is under way."""
        from fabric_kernel.supervisor.prepared import Prepared

        if target not in self.prepared or self.prepared[target].is_over:
            self.prepared[target] = Prepared(
                self.session,
                target,
                lambda: self.current,
                self.autosaver,
                self.activity,
                self._endings,
                trust=trust,
            )
        return self.prepared[target]

    async def stop_prepared(self, sandbox_id: str | None = None) -> list[str]:
        """End that sandbox if it is a prepared one, or all of those. Returns the ids of those that ended."""
        chosen = [each for each in self.prepared.values() if sandbox_id in (None, each.id)]
        if endings := {each.id: ending for each in chosen if (ending := each.end())}:
            await asyncio.wait(endings.values())
        return list(endings)

    @functools.cached_property
    def jobs(self) -> Jobs:
        from fabric_kernel.jobs.jobs import Jobs

        jobs = Jobs(self.session)
        self._on_close.subscribe(jobs.close)
        return jobs

    @functools.cached_property
    def clusters(self) -> Clusters:
        from fabric_kernel.supervisor.clusters import Clusters

        clusters = Clusters(self.session, self.forwards, self.activity, self._endings)
        self.on_switch.subscribe(clusters.cells_moved)
        self.after_switch.subscribe(clusters.ended)
        self._on_close.subscribe(clusters.close)
        return clusters

    def take_over(self, start: HeadStart) -> None:
        self._starting = self.tasks.start(self._finish(start), "Starting the sandbox")
        self._previous = self.tasks.start(self._look_for_previous(start), "Looking for the previous kernel")

    async def present_target(self) -> Target | None:
        """Where the next cell would run. None on the host, or if that can't be told."""
        if sandbox := await self.started():
            return sandbox.target
        with contextlib.suppress(FabricError):  # The next cell meets it again.
            return None if self.host else await self.session.starting_target()
        return None

    def forget_start_problem(self) -> None:
        self._start_problem = None

    async def started(self) -> LiveSandbox | None:
        """The current sandbox, once a start that is under way has ended. It starts none."""
        if self._starting:
            await asyncio.wait([self._starting])
            self._starting = None
        return self._sandbox

    async def ready(self) -> Runtime:
        """Where cells run, started or recovered if need be."""
        await self.started()
        match self._absence:
            case Gone() as gone:
                raise SandboxGoneError(gone.describe(self.history))
            case Detached() as detached:
                self._absence = None
                self.on_switch.emit(self.current)
                raise DetachedError(detached.describe(self.history))
            case Parked() as parked:
                await self._endings.wait()  # The last files of the one before must be home.
                await self.switch(await recovery.after_idle_stop(self.session, parked), None)
        if self._sandbox is None and self.host:
            return self.host
        sandbox = self._sandbox or await self._start(await self.session.starting_target())
        await sandbox.ready()
        return sandbox

    @contextlib.asynccontextmanager
    async def turn(self, cell: int) -> AsyncIterator[None]:
        self._ran_code = False
        self._link_news.begin_cell()
        self.autosaver.may_be_replaced()
        try:
            with self.activity.cell():
                self._link_news.tell(self._sandbox, in_cell=True)
                self._cell = cell
                yield
        except FabricError as error:
            if (explained := self.explain(error)) is error:
                raise
            raise explained from None
        finally:
            self.autosaver.name_present()

    def code_begins(self, step: Step | None = None) -> None:
        """The variables are about to change in this turn, so `undo` can come back to here."""
        if self._ran_code:  # A turn is one step, however many parts it has.
            self.history.steps.pop()
        self.history.push(step or Step(self._cell))
        self._ran_code = True
        self.autosaver.may_be_replaced()

    def host_code_begins(self, cell: int) -> None:
        """The extension's own shell is about to change, which autosave does not follow."""
        self.history.push(Step(cell))

    async def run_cell(
        self, sandbox: LiveSandbox, request: Message, on_start: Callable[[], object], *, hidden: bool
    ) -> Message:
        """Run an `execute_request`. A visible one in the current sandbox is a step that `undo` knows."""
        if hidden or sandbox is not self._sandbox:
            return await sandbox.run_cell(request, on_start=on_start)
        await self._tell_of_previous(sandbox)
        step = Step(self._cell)
        request = self.autosaver.tagged(request, step)

        def begin() -> None:
            self.code_begins(step)
            self.autosaver.cell_began()
            on_start()

        hints = Hints(sandbox)
        stop_reading = sandbox.listen(hints.see)
        try:
            reply = await sandbox.run_cell(request, on_start=begin)
        except KernelDiedError as error:
            raise KernelDiedError(f"{error} {recovery.outlook(self.history)}") from None
        finally:
            stop_reading()
        hints.after_cell(request, reply)
        return reply

    async def switch(
        self, sandbox: LiveSandbox | None, step: Step | None, *, keep_old: float | None = None
    ) -> None:
        """Make `sandbox` current, with the state of `step`, then end the sandbox that was.

        Without `step`, the history stays as it is. With `keep_old`, the old one runs on for that long.
        """
        if old := self._drop():
            old.autosaves.disown()
        self._sandbox, self._absence, self._start_problem, self._has_started = sandbox, None, None, True
        self.replaced(step)
        self.on_switch.emit(self.current)
        retiring = old and self._endings.start(old.retire(Reason.MOVED, keep_for=keep_old), _stopping(old))
        if sandbox:
            for unsubscribe in (
                sandbox.on_phase.subscribe(functools.partial(self._on_phase, sandbox)),
                sandbox.on_restart.subscribe(functools.partial(self._after_crash, sandbox)),
                sandbox.listen(self.frontend.relay),
            ):
                self._subscriptions.callback(unsubscribe)
        try:
            if sandbox:
                await self.welcome(sandbox)
            if retiring:
                await asyncio.wait([retiring])
            await self.after_switch.emit()
        except asyncio.CancelledError:
            if not old:
                raise
            # The move is made. To fail now would tell the user that they are where they were.

    async def give_up(self) -> LiveSandbox | None:
        """Go on without the current sandbox, and return it for the caller to end."""
        sandbox = self._drop()
        await self.switch(None, None)
        return sandbox

    async def detach(self, sandbox: LiveSandbox, seconds: float) -> None:
        """Leave the current sandbox running on its own."""
        await self.autosaver.finish(seconds=5)
        try:
            self._is_detaching = True
            await sandbox.detach(seconds)
        finally:
            self._is_detaching = False
            if sandbox.is_kept or sandbox.phase is Phase.DETACHED:
                self._drop()
                await self.switch(None, None)
                self._absence = None if self.host else Detached(sandbox.id)

    def replaced(self, step: Step | None) -> None:
        """The variables are now those of `step`, or of the history's present."""
        if step:
            self.history.push(step)
        self._ran_code = False
        self.autosaver.may_be_replaced()

    def saved_as(self, manifest: Manifest) -> None:
        """The present state is in this snapshot too, so `undo` and recovery can go back to it."""
        self.history.saved_as(manifest.id)

    async def welcome(self, sandbox: LiveSandbox) -> None:
        """Get a kernel process that is new to this notebook ready for cells."""
        await self.on_new_kernel.emit(sandbox)

    def explain(self, error: FabricError) -> FabricError:
        """`error`, with the way on if it is about the current sandbox having gone or been detached."""
        match self._absence:
            case Gone(cause=cause) as gone if str(cause) == str(error):
                return SandboxGoneError(gone.describe(self.history))
            case Detached() as detached if isinstance(error, DetachedError):
                return DetachedError(detached.describe(self.history))
        return error

    async def close(self) -> None:
        """End the sandboxes. If this is cut short, or the process dies, their watchdogs do the rest."""
        await cancel(self._starting)
        for prepared in self.prepared.values():
            prepared.end()
        busy = bool(self._sandbox and self._sandbox.is_busy)
        if sandbox := self._drop():
            runs_on = busy and sandbox.target.keep_running
            ending = sandbox.leave() if runs_on else sandbox.retire(Reason.SHUTDOWN)
            self._endings.start(ending, _stopping(sandbox))
        self._endings.start(self._on_close.emit(), "Closing")
        await self._endings.wait()
        await self.tasks.wait()
        self.session.close()

    async def _finish(self, start: HeadStart) -> None:
        try:
            if sandbox := await start.sandbox:
                await self.switch(sandbox, None)
        except FabricError as error:  # The first cell meets it again, and can show it.
            self._start_problem = error

    async def _look_for_previous(self, start: HeadStart) -> Previous | None:
        await start.has_time_to_spare.wait()
        try:
            return await asyncio.to_thread(find_previous, self.session, self.autosaver.kernel_id)
        except FabricError:  # The first command that needs the store says what is wrong with it.
            return None

    async def _tell_of_previous(self, sandbox: LiveSandbox) -> None:
        """Before the first cell of a kernel whose notebook ran somewhere else last time."""
        looking, self._previous = self._previous, None
        if not looking or len(self.history.steps) > 1:
            return
        await asyncio.wait([looking])
        previous = None if looking.exception() else looking.result()
        if previous and previous.is_certain and previous.target not in (None, sandbox.target):
            assert previous.target
            self.session.reporter.notice(
                f"Cells run on {sandbox.label} now. Before the restart they ran on {previous.target.label}: "
                f"`{previous.command(sandbox.target)}` goes back there, with the variables."
            )

    async def _start(self, target: Target) -> LiveSandbox:
        if self._has_started:
            self.session.reporter.notice(f"Starting a new sandbox on {target.label}, with no variables.")
        try:
            sandbox = await startup.create(self.session, target)
        except FabricError as error:
            self._start_problem = error
            raise
        await self.switch(sandbox, Step(self._cell, blank=True) if self._has_started else None)
        return sandbox

    def _drop(self) -> LiveSandbox | None:
        """Stop treating the current sandbox as current, and return it."""
        old, self._sandbox = self._sandbox, None
        if old:
            self._subscriptions.close()
            self.on_switch.emit(None)
            self.frontend.kernel_changed()
        return old

    def _retire(self, absence: Absence, reason: Reason) -> None:
        if sandbox := self._drop():
            present = self.history.present
            snapshot = None if present.blank or present.snapshot_id else last_snapshot(sandbox.id)
            if isinstance(absence, Gone):
                kept_id = self.autosaver.point_to_machine(sandbox)
                absence = Gone(absence.target, absence.cause, kept_id, snapshot["name"] if snapshot else None)
            self._absence = absence
            ending = sandbox.retire(reason, snapshot=snapshot)
            self._endings.start(ending, _stopping(sandbox))

    async def _after_crash(self, sandbox: LiveSandbox, cause: str) -> None:
        await recovery.after_crash(sandbox, self.history, cause, self._cell)
        self.replaced(None)
        await self.welcome(sandbox)

    def _on_phase(self, sandbox: LiveSandbox, phase: Phase, cause: FabricError | None) -> None:
        self._link_news.tell(sandbox, in_cell=self.activity.in_cell)
        if phase is Phase.CRASHED:
            self.frontend.kernel_changed()
        elif cause and (phase is Phase.GONE or (phase is Phase.DETACHED and not self._is_detaching)):
            self._drop()
            if phase is Phase.DETACHED:
                self._absence = Detached(sandbox.id)
            else:
                self._absence = Gone(sandbox.target, cause, self.autosaver.point_to_machine(sandbox))
            self._endings.start(sandbox.leave(), f"Leaving sandbox {sandbox.id}")


def _stopping(sandbox: LiveSandbox) -> str:
    return f"Stopping sandbox {sandbox.id}"
