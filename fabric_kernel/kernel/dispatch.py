"""Decides who answers each request, and keeps the shell's requests in order."""

from __future__ import annotations

import asyncio
import functools
import time
from collections import deque
from collections.abc import Container
from typing import cast

from fabric_kernel.config.log import explain
from fabric_kernel.errors import FabricError
from fabric_kernel.kernel.cell import Cell
from fabric_kernel.kernel.console import Console
from fabric_kernel.kernel.debugger import Debugger
from fabric_kernel.kernel.editors import Editors
from fabric_kernel.kernel.replies import empty_reply, kernel_info
from fabric_kernel.kernel.sockets import Request
from fabric_kernel.kernel.subshells import CONTROL_REQUESTS, Subshell, Subshells, for_main_shell
from fabric_kernel.kernel.widgets import Widgets
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message
from fabric_kernel.supervisor.supervisor import Supervisor

# What the sandbox's kernel answers. Like ipykernel, the host says only busy and idle to any other.
_QUESTIONS = frozenset(
    f"{name}_request" for name in ("complete", "inspect", "history", "is_complete", "comm_info", "usage")
)
_COMM_MESSAGES = frozenset({"comm_open", "comm_msg", "comm_close"})
# Cells that were sent together with a failing one may still be on their way when it fails.
_STRAGGLER_SECONDS = 0.01
# A look that comes this long after a cell began was not sent along with it, as by Run All.
_SENT_APART_SECONDS = 1.0
# Jupyter interrupts a kernel just before it shuts it down.
_SHUTDOWN_FOLLOWS_WITHIN = 0.3


class Dispatcher:
    def __init__(self, console: Console, supervisor: Supervisor) -> None:
        self.stopping = asyncio.Event()
        self._console, self._supervisor = console, supervisor
        supervisor.on_switch.subscribe(lambda runtime: console.forget_finished_cells() if runtime else None)
        self._widgets = Widgets(console, supervisor)
        self._editors = Editors(supervisor)
        self._subshells = Subshells(console, supervisor)
        self._debugger = Debugger(console, supervisor)
        self._queue: deque[Request] = deque()
        self._arrived = asyncio.Event()
        self._cell: Cell | None = None
        self._cell_began = 0.0
        self._cell_moved_on = asyncio.Event()
        """Set when the cell's code starts in a sandbox, and when the cell ends."""
        self._between_cells = asyncio.Lock()
        self._count = 0
        self._worker: asyncio.Task[None] | None = None

    def receive(self, request: Request) -> None:
        message = request.message
        if message.socket == "control":
            self._control(request)
        elif message.socket == "stdin":
            if not self._console.take_input(message):
                self._send_input(message)
        elif self._widgets.restore_page(request, is_busy=bool(self._cell)):
            self._say_busy()
        elif message.header.get("subshell_id"):
            self._subshells.receive(request, self._serve_in_subshell)
        elif self._may_overtake(request):
            self._supervisor.tasks.start(self._overtake(request), "A command")
        elif message.kind in _COMM_MESSAGES and self._cell and self._cell.running_in:
            # The cell may be awaiting this very answer. Earlier ones go first.
            for each in (*self._take_queued(_COMM_MESSAGES), request):
                self._forward(each, self._supervisor.sandbox)
        else:
            self._queue.append(request)
            self._arrived.set()

    def interrupt(self) -> None:
        sandbox, cell = self._supervisor.sandbox, self._cell
        if cell is None:
            if sandbox and sandbox.has_inherited_cell:
                sandbox.interrupt()
        elif sandbox and sandbox.target.keep_running:
            asyncio.get_running_loop().call_later(
                _SHUTDOWN_FOLLOWS_WITHIN, self._interrupt_unless_stopping, cell
            )
        else:
            cell.interrupt()

    async def work(self) -> None:
        self._worker = asyncio.current_task()
        while not self.stopping.is_set():
            while not self._queue:
                self._arrived.clear()
                await self._arrived.wait()
            request = self._queue.popleft()
            try:
                if request.message.kind == "execute_request":
                    await self._execute(request)
                elif not self._answer_here(request):
                    self._forward(request, await self._supervisor.started())
            except Exception as error:  # The frontend waits for a reply, and later requests for their turn.
                self._answer_with_error(request, explain(error))

    def _answer_with_error(self, request: Request, error: FabricError) -> None:
        self._console.warn(str(error))
        content = {"status": "error", "ename": "FabricError", "evalue": str(error), "traceback": []}
        takes_reply = request.message.kind.endswith("_request")
        self._console.answer(request, content | {"execution_count": self._count} if takes_reply else None)

    async def close(self) -> None:
        if self._worker and not (self._cell and self._cell.running_in):
            self._worker.cancel()  # A handoff that is under way removes its target.
            await asyncio.wait([self._worker])
        await self._supervisor.close()

    def _interrupt_unless_stopping(self, cell: Cell) -> None:
        if not self.stopping.is_set():
            cell.interrupt()

    async def _execute(self, request: Request) -> None:
        cell = Cell(
            request,
            self._console,
            self._supervisor,
            debugging=self._debugger.is_on,
            from_editor=self._editors.recognise(request.message),
        )
        cell.on_sandbox_start.subscribe(self._cell_moved_on.set)
        async with self._between_cells:
            self._cell, self._cell_began = cell, time.monotonic()
        before = self._supervisor.sandbox
        try:
            await cell.run(self._count + 1, self._count_in(request.message))
        finally:
            self._cell = None
            self._cell_moved_on.set()
        if (sandbox := self._supervisor.sandbox) and sandbox is not before:
            self._count = max(self._count, sandbox.inherited_count)
        if cell.is_from_editor:
            self._editors.remember(cell.code)
        aborting = cell.ends_the_run
        if aborting:
            await asyncio.sleep(_STRAGGLER_SECONDS)
        cell.finish()
        if aborting:
            for queued in self._take_queued({"execute_request"}):
                self._console.abort(queued)
        if cell.wants_exit:
            self.stopping.set()

    def _count_in(self, cell: Message) -> int:
        """The execution count once this cell has begun. All subshells share it."""
        content = cell.read()
        if content.get("store_history", True) and not content.get("silent"):
            self._count += bool(str(content.get("code", "")).strip())
        return self._count

    def _send_input(self, reply: Message) -> None:
        if sandbox := (self._cell and self._cell.running_in) or self._supervisor.sandbox:
            try:
                sandbox.send(reply)
            except FabricError as error:
                self._console.warn(f"Your input did not reach the sandbox. {error}")

    def _may_overtake(self, request: Request) -> bool:
        """Whether it is a cell such as `%fabric status`, typed while the user waits for a long cell."""
        message = request.message
        if not (self._cell and message.kind == "execute_request" and b"%fabric" in message.content):
            return False
        is_sent_along = time.monotonic() - self._cell_began < _SENT_APART_SECONDS
        ahead = [self._cell.request, *self._queue] if is_sent_along else self._queue
        if any(each.client == request.client and each.message.kind == "execute_request" for each in ahead):
            return False
        from fabric_kernel.kernel import side_cell

        return side_cell.only_looks(self._supervisor, str(message.read().get("code", "")))

    async def _overtake(self, request: Request) -> None:
        await self._run_beside(request, Subshell())
        self._say_busy()

    def _say_busy(self) -> None:
        """After an answer that overtook the cell, the page would show an idle kernel."""
        if self._cell:
            self._console.status("busy", self._cell.request)

    async def _serve_in_subshell(self, request: Request, subshell: Subshell) -> None:
        message = request.message
        if message.kind == "execute_request":
            if not await self._run_beside(request, subshell) and message.read().get("stop_on_error", True):
                subshell.failures += 1
        elif not self._answer_here(request):
            # Between cells the main shell serves, so that a widget's callback never runs during a save.
            if sandbox := self._cell and self._cell.running_in:
                try:
                    self._forward(request, sandbox, await self._subshells.address(message, subshell, sandbox))
                except FabricError:
                    self._forward(request, None)
            else:
                self._queue.append(request)
                self._arrived.set()

    async def _run_beside(self, request: Request, subshell: Subshell) -> bool:
        from fabric_kernel.kernel import side_cell

        execute = functools.partial(self._execute_in_subshell, subshell)
        count = self._count_in(request.message)
        return await side_cell.run(request, self._console, self._supervisor, count, execute)

    async def _execute_in_subshell(self, subshell: Subshell, message: Message) -> Message:
        # While a command such as a handoff runs, what the code changed could be left behind.
        while self._cell and not self._cell.running_in:
            self._cell_moved_on.clear()
            await self._cell_moved_on.wait()
        sandbox = self._supervisor.sandbox
        if not (self._cell and sandbox):
            async with self._between_cells:
                sandbox = cast(LiveSandbox, await self._supervisor.ready())
        self._supervisor.activity.touch()
        return await sandbox.run_cell(await self._subshells.address(message, subshell, sandbox))

    def _take_queued(self, kinds: Container[str]) -> list[Request]:
        taken = [request for request in self._queue if request.message.kind in kinds]
        if taken:
            self._queue = deque(request for request in self._queue if request.message.kind not in kinds)
        return taken

    def _control(self, request: Request) -> None:
        if request.message.kind == "interrupt_request":
            self._console.answer(request, {"status": "ok"})
            self.interrupt()
        elif request.message.kind in CONTROL_REQUESTS:
            self._subshells.control(request)
        elif request.message.kind == "execute_request":
            self._subshells.receive(request, self._serve_in_subshell)
        elif request.message.kind == "debug_request":
            self._supervisor.tasks.start(self._debugger.serve(request), "The debugger")
        elif not self._answer_here(request):
            self._supervisor.tasks.start(self._forward_once_started(request), "A control request")

    async def _forward_once_started(self, request: Request) -> None:
        self._forward(request, await self._supervisor.started())

    def _answer_here(self, request: Request) -> bool:
        message, sandbox = request.message, self._supervisor.sandbox
        if message.kind == "kernel_info_request":
            self._console.answer(request, kernel_info(sandbox.python if sandbox else None))
        elif message.kind == "connect_request":
            self._console.answer(request, {"status": "ok", **self._console.ports})
        elif message.kind == "shutdown_request":
            content = {"status": "ok", "restart": bool(message.read().get("restart"))}
            self._console.publish("shutdown_reply", content, message.header)
            self._console.answer(request, content)
            self.stopping.set()
        elif message.kind == "complete_request" and b"fabric" in message.content:
            return self._complete(request)
        elif message.kind not in _QUESTIONS and not message.kind.startswith("comm_"):
            self._console.answer(request, None)
        else:
            return False
        return True

    def _complete(self, request: Request) -> bool:
        from fabric_kernel.commands.completion import complete

        content = request.message.read()
        code, cursor = str(content.get("code", "")), content.get("cursor_pos")
        cursor = cursor if isinstance(cursor, int) else len(code)
        if found := complete(self._supervisor, code, cursor):
            span = {"cursor_start": found.start, "cursor_end": cursor}
            self._console.answer(request, {"status": "ok", "matches": found.matches, "metadata": {}, **span})
        return found is not None

    def _forward(
        self, request: Request, sandbox: LiveSandbox | None, addressed: Message | None = None
    ) -> None:
        """`addressed` is the request's message for a subshell of the sandbox's kernel."""
        message, console = request.message, self._console
        takes_reply = message.kind in _QUESTIONS
        if sandbox and sandbox.has_kernel and not (takes_reply and sandbox.trouble):
            if message.socket == "shell":
                self._supervisor.activity.touch()
            try:
                sandbox.send(addressed or for_main_shell(message))
            except FabricError as error:
                console.warn(
                    f"A widget's or an editor's message did not reach the sandbox. {error} "
                    "`%fabric upload` sends a file of any size."
                )
                console.answer(request, empty_reply(message) if takes_reply else None)
            else:
                (console.await_reply if takes_reply else console.await_idle)(request)
        elif message.kind.startswith("comm_"):
            self._widgets.stand_in(request)
        else:
            console.answer(request, empty_reply(message))
