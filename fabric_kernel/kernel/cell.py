"""One `execute_request`: code goes to the sandbox, `%fabric` lines run here, and it gets one reply."""

from __future__ import annotations

import asyncio
import functools
from typing import Any

from fabric_kernel.commands.cells import Code, Piece, saves_variables, split_cell
from fabric_kernel.config.log import explain
from fabric_kernel.errors import FabricError
from fabric_kernel.events import Event
from fabric_kernel.kernel.console import Console
from fabric_kernel.kernel.sockets import Request
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message, encode, now
from fabric_kernel.supervisor.supervisor import Supervisor


class Cell:
    def __init__(
        self,
        request: Request,
        console: Console,
        supervisor: Supervisor,
        *,
        debugging: bool,
        from_editor: bool,
    ) -> None:
        self.request, self._console, self._supervisor = request, console, supervisor
        self._debugging = debugging
        content = self._content = request.message.read()
        self.code = str(content.get("code", ""))
        self.silent = bool(content.get("silent"))
        self.stops_on_error = bool(content.get("stop_on_error", True)) and not self.silent
        self._allow_stdin = bool(content.get("allow_stdin"))
        self.is_from_editor = from_editor
        self.on_sandbox_start: Event[[]] = Event()
        self.is_hidden = self.silent or self.is_from_editor
        self.reply: dict[str, Any] = {"status": "ok", "user_expressions": {}, "payload": []}
        self._started = now()
        self._metadata: bytes | None = None
        self._running_in: LiveSandbox | None = None
        self._task: asyncio.Task[Any] | None = None
        self._interrupted = False

    @property
    def running_in(self) -> LiveSandbox | None:
        """Where its code runs now. None while Fabric's own work does."""
        return self._running_in

    @property
    def ends_the_run(self) -> bool:
        return self.stops_on_error and (self._interrupted or self.reply["status"] != "ok")

    @property
    def wants_exit(self) -> bool:
        payloads = [each for each in self.reply.get("payload", ()) if isinstance(each, dict)]
        return any(each.get("source") == "ask_exit" and not each.get("keepkernel") for each in payloads)

    def interrupt(self) -> None:
        """The user's code gets a KeyboardInterrupt. Fabric's own work is cancelled, and cleans up."""
        if self._running_in:
            self._running_in.interrupt()
            # The user may stop waiting for a sandbox that can't be reached; the interrupt still follows.
            if not self._running_in.trouble:
                return
        if self._task:
            self._interrupted = True
            self._task.cancel()

    async def run(self, number: int, count: int) -> None:
        """Everything but the reply, which bears `count`: `number`, unless the cell is not in the history."""
        console = self._console
        self._task = asyncio.current_task()
        console.status("busy", self.request)
        if not self.silent:
            announced = {"code": self.code, "execution_count": number}
            console.publish("execute_input", announced, self.request.message.header)
        console.begin_cell(self.request, allow_stdin=self._allow_stdin, visible=not self.is_hidden)
        is_kept = self.code.strip() and not self.is_hidden
        kept = console.outputs.begin(self.request.message.id, number, self.code) if is_kept else None
        try:
            pieces = split_cell(self.code)
            async with self._supervisor.turn(number):
                await self._run_pieces(pieces, number)
        except FabricError as error:
            self._fail(type(error).__name__, str(error))
        except asyncio.CancelledError:
            if not self._interrupted:
                raise
            self._fail("KeyboardInterrupt", self._what_the_interrupt_did())
        except Exception as error:
            self._fail("FabricError", str(explain(error)))
        finally:
            while self._interrupted and self._task and self._task.uncancel():
                pass
            self._task = self._running_in = None
            console.end_cell()
            if kept:
                kept.ended.set()
        self.reply["execution_count"] = count

    def finish(self) -> None:
        metadata = self._metadata or encode({"started": self._started, "status": self.reply["status"]})
        self._console.reply(self.request, self.reply, metadata)
        self._console.status("idle", self.request)

    async def _run_pieces(self, pieces: list[Piece], number: int) -> None:
        last_code = max((index for index, piece in enumerate(pieces) if isinstance(piece, Code)), default=-1)
        for index, piece in enumerate(pieces):
            if self._interrupted:  # It came too late for the command before.
                raise asyncio.CancelledError
            if isinstance(piece, Code):
                wishes: dict[str, Any] = {"count": number, "partial": index < len(pieces) - 1}
                if wishes["partial"] and saves_variables(pieces[index + 1]):
                    wishes["saved_next"] = True
                source = piece.source
                if self._debugging and len(pieces) > 1:  # Breakpoints name lines of the whole cell.
                    source, wishes["cell"] = "\n" * (piece.line - 1) + source, self.code
                await self._run_code(source, wishes, is_last=index == last_code)
            else:
                from fabric_kernel.commands.runner import run_line

                await run_line(self._supervisor, piece, functools.partial(self._run_burst, number))
            if self.reply["status"] != "ok":
                return

    async def _run_burst(self, number: int, sandbox: LiveSandbox, source: str) -> bool:
        await self._execute(sandbox, source, {"count": number}, is_last=True)
        return self.reply["status"] == "ok"

    async def _run_code(self, source: str, wishes: dict[str, Any], *, is_last: bool) -> None:
        supervisor = self._supervisor
        can_wait = self.is_from_editor or not (source.strip() or self._content.get("user_expressions"))
        if can_wait and not await supervisor.started():
            return  # An editor's own code must not start a bill. It runs when a sandbox does.
        sandbox = await supervisor.ready()
        assert isinstance(sandbox, LiveSandbox)
        await self._execute(sandbox, source, wishes, is_last=is_last)

    async def _execute(
        self, sandbox: LiveSandbox, source: str, wishes: dict[str, Any], *, is_last: bool
    ) -> None:
        supervisor, console = self._supervisor, self._console
        content = self._content | {"code": source, "stop_on_error": False}
        if not is_last:
            content |= {"store_history": False, "user_expressions": {}}
        message = self.request.message
        metadata = Message("shell", {}, {}, content=message.metadata).read() | {"fabric": wishes}
        message = message._replace(metadata=encode(metadata), content=encode(content))

        def on_start() -> None:
            console.end_progress()
            self._running_in, console.code_is_running = sandbox, True
            self.on_sandbox_start.emit()
            if self._interrupted:  # `asyncio.wait_for` drops a cancellation that comes with its result.
                sandbox.interrupt()

        try:
            reply = await supervisor.run_cell(sandbox, message, on_start, hidden=self.is_hidden)
        finally:
            console.code_is_running = False
        self._running_in = None
        self._take(reply)

    def _take(self, reply: Message) -> None:
        payload, self.reply, self._metadata = self.reply["payload"], reply.read(), reply.metadata
        more = self.reply.get("payload")
        self.reply["payload"] = payload + (more if isinstance(more, list) else [])
        self.reply.setdefault("status", "error")

    def _what_the_interrupt_did(self) -> str:
        if self._running_in:
            return "The sandbox can't be reached. It gets the interrupt as soon as the connection is back."
        return "Interrupted."

    def _fail(self, name: str, text: str) -> None:
        self._console.end_progress()
        self.reply, self._metadata = self._console.fail(self.request, name, text), None
