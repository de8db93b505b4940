"""One debugger for the frontend, whichever kernel process runs the cells."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from fabric_kernel.errors import FabricError
from fabric_kernel.kernel.console import Console
from fabric_kernel.kernel.debug_session import CELL_FOLDER, DebugSession, Json, part
from fabric_kernel.kernel.sockets import Request
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message, encode
from fabric_kernel.supervisor.supervisor import Supervisor

_PATH_KEYS = frozenset({"path", "source", "sourcePath", "tmpFilePrefix"})
_MAX_DEPTH = 8
_START_SECONDS = 90


class Debugger:
    """Frontends see the same paths for cells and workspace files, wherever those are."""

    def __init__(self, console: Console, supervisor: Supervisor) -> None:
        self._console, self._supervisor = console, supervisor
        self._session = DebugSession()
        self._turn = asyncio.Lock()
        self._folders: dict[str, str] = {}
        """The current kernel's name for each folder. Empty until that kernel has been given the session."""
        self._is_replaying = False
        self._stopped_thread: Any = None
        console.on_debug_event = self._relay_event
        console.on_kernel_changed.subscribe(self._forget_kernel)
        supervisor.on_new_kernel.subscribe(self._greet)

    @property
    def is_on(self) -> bool:
        return self._session.is_started

    async def serve(self, request: Request) -> None:
        async with self._turn:
            asked = request.message.read()
            self._console.expect(request.message)
            self._console.status("busy", request)
            reply = None if self._session.knows_source(asked) else await self._ask_sandbox(request.message)
            if reply is None:
                reply = self._session.answer(asked)
                if asked.get("command") == "attach":
                    self._announce("initialized", {})
            self._session.note(asked, reply)
            self._console.reply(request, reply)
            self._console.status("idle", request)

    async def _ask_sandbox(self, message: Message) -> Json | None:
        """None if there is no kernel to ask, or it ends first. One that is starting catches up later."""
        sandbox = self._supervisor.sandbox
        if sandbox and sandbox.has_kernel:
            with contextlib.suppress(FabricError):
                await self._hand_over(sandbox)
                reply = await self._exchange(sandbox, message)
                return reply if sandbox is self._supervisor.sandbox else None
        return None

    async def _greet(self, sandbox: LiveSandbox) -> None:
        if self.is_on or self._turn.locked():
            # An interrupt ends only the wait: half a handshake would leave the debugger stuck.
            work = self._supervisor.tasks.start(self._resume(sandbox), "Starting the debugger")
            if not (await asyncio.wait([work], timeout=_START_SECONDS))[0]:
                self._console.notice("The debugger has not started there yet, so breakpoints may be missed.")

    async def _resume(self, sandbox: LiveSandbox) -> None:
        async with self._turn:
            with contextlib.suppress(FabricError):  # The kernel has ended, which the cell reports.
                await self._hand_over(sandbox)

    async def _hand_over(self, sandbox: LiveSandbox) -> None:
        if self._folders or sandbox is not self._supervisor.sandbox:
            return
        info = part(await self._command(sandbox, "debugInfo", {}), "body")
        if sandbox is not self._supervisor.sandbox:
            return
        self._folders = {
            CELL_FOLDER: str(info.get("tmpFilePrefix") or CELL_FOLDER),
            f"{sandbox.workspace.root.as_posix()}/": f"{sandbox.workspace_path}/",
        }
        if not self.is_on:
            return
        self._console.progress("Starting the debugger")
        self._is_replaying = True
        try:
            for command, arguments in () if info.get("isStarted") else self._session.opening():
                if not (await self._command(sandbox, command, arguments)).get("success"):
                    self._session.is_started = False
                    self._console.notice(f"The debugger is off: debugpy does not start on {sandbox.label}.")
                    return
            for command, arguments in self._session.breakpoints():
                await self._command(sandbox, command, arguments)
        finally:
            self._is_replaying = False

    async def _command(self, sandbox: LiveSandbox, command: str, arguments: Json) -> Json:
        content = {"type": "request", "seq": 1, "command": command, "arguments": arguments}
        return await self._exchange(sandbox, Message.new("control", "debug_request", content))

    async def _exchange(self, sandbox: LiveSandbox, message: Message) -> Json:
        folders = self._folders
        content = encode(_moved(message.read(), folders))
        reply = await sandbox.ask(message._replace(content=content))
        return _moved(reply.read(), _reversed(folders))

    def _relay_event(self, message: Message) -> Message | None:
        event = message.read()
        if event.get("event") == "stopped":
            self._stopped_thread = part(event, "body").get("threadId")
        elif event.get("event") == "continued":
            self._stopped_thread = None
        elif self._is_replaying:
            return None  # To the frontend, the session began long ago.
        return message._replace(content=encode(_moved(event, _reversed(self._folders))))

    def _forget_kernel(self) -> None:
        self._folders = {}
        if self._stopped_thread is not None:
            self._announce("continued", {"threadId": self._stopped_thread, "allThreadsContinued": True})
            self._stopped_thread = None

    def _announce(self, event: str, body: Json) -> None:
        self._console.publish("debug_event", {"type": "event", "seq": 0, "event": event, "body": body}, {})


def _reversed(folders: dict[str, str]) -> dict[str, str]:
    return {there: here for here, there in folders.items()}


def _moved(value: Any, folders: dict[str, str], key: str = "", depth: int = 0) -> Any:
    """`value`, with each path that is in one of `folders` put in its counterpart."""
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return {name: _moved(item, folders, name, depth + 1) for name, item in value.items()}
    if isinstance(value, list) and depth < _MAX_DEPTH:
        return [_moved(item, folders, "", depth + 1) for item in value]
    if isinstance(value, str) and key in _PATH_KEYS:
        for old, new in folders.items():
            if value.startswith(old):
                return new + value.removeprefix(old)
    return value
