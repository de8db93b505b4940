"""The extension in one shell: a supervisor on the bridge's loop, and what the shell's thread asks of it."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from fabric_kernel.commands.cells import Burst, Line
from fabric_kernel.config.folders import find_root
from fabric_kernel.errors import FabricError
from fabric_kernel.extension.bridge import Bridge
from fabric_kernel.extension.failures import from_error, from_reply
from fabric_kernel.extension.host import HostRuntime
from fabric_kernel.extension.imports import ImportGuard
from fabric_kernel.extension.screen import Screen
from fabric_kernel.sandbox.lifetime.record import read_record
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message, encode
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import Tasks
from fabric_kernel.supervisor.supervisor import Supervisor

# What takes longer, the sandbox's watchdog finishes.
_EXIT_SECONDS = 2.0
_UNLOAD_SECONDS = 30.0


class Extension:
    """Its plain methods belong to the shell's thread, and its coroutines to the loop."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._pid = shell, os.getpid()
        self._guard = ImportGuard(find_root(Path.cwd()))
        self.bridge = Bridge(self._guard)
        self._screen = Screen(shell, self.bridge)
        session = HostSession.of_this_kernel(self._screen)
        self._host = HostRuntime(shell, session, self.bridge, self._guard)
        self.supervisor = Supervisor(session, self._screen, self._host)
        self.bridge.on_interrupt = self._pass_on_interrupt
        self._hooks = contextlib.ExitStack()
        self._turn = contextlib.AsyncExitStack()
        self._is_in_cell = self._may_be_away = False

    @staticmethod
    def of(shell: Any) -> Extension | None:
        return getattr(shell, "fabric_extension", None)

    def open(self, hooks: contextlib.AbstractContextManager[None]) -> None:
        """`hooks` sends the shell's cells here while it is entered."""
        self._guard.install()
        self.bridge.wait(self._host.start())
        self._hooks.enter_context(hooks)
        self._shell.fabric_extension = self
        # By the time of `atexit`, thread pools refuse work.
        getattr(threading, "_register_atexit", atexit.register)(self._close, _EXIT_SECONDS)

    def unload(self) -> None:
        """If the sandbox's state can't be saved, it raises and nothing ends."""
        try:
            with self.turn(self._shell.execution_count):
                self.bridge.wait(self._leave_sandbox())
        except (Exception, KeyboardInterrupt) as error:
            raise from_error(error) from None
        self._close(_UNLOAD_SECONDS)

    @property
    def is_elsewhere(self) -> bool:
        """Only the loop can tell: it replaces a sandbox with an absence in two steps."""
        return bool(self.supervisor.sandbox or self.supervisor.absence)

    def is_away(self) -> bool:
        """Whether code belongs in a sandbox now."""

        async def look() -> bool:
            return self.is_elsewhere

        # Only a command leaves the host, so most cells there need not ask the loop.
        self._may_be_away = self._may_be_away and self.bridge.wait(look())
        return self._may_be_away

    @contextlib.contextmanager
    def turn(self, number: int, info: Any = None) -> Iterator[None]:
        """Surrounds a cell, which `info` describes. One that runs within another shares its turn."""
        if self._is_in_cell:
            yield
            return
        try:
            self._is_in_cell = True
            self.bridge.wait(self._begin_turn(number, info))
            yield
        except FabricError as error:
            raise self.supervisor.explain(error) from None
        finally:
            self._is_in_cell = False
            if self._is_open:
                self.bridge.wait(self._turn.aclose())

    @contextlib.contextmanager
    def host_code(self, number: int) -> Iterator[None]:
        """Surrounds the user's code on the host."""
        surroundings = contextlib.AsyncExitStack()
        self.bridge.wait(surroundings.enter_async_context(self._around_host_code(number)))
        try:
            yield
        finally:
            if self._is_open:
                self.bridge.call_soon(
                    lambda: self.supervisor.tasks.start(surroundings.aclose(), "Ending the cell")
                )

    def run_code(self, source: str, number: int, info: Any, *, partial: bool, is_last: bool) -> None:
        """`info` is IPython's description of the cell. An error in the sandbox raises `CellFailure`."""

        async def run() -> dict[str, Any]:
            sandbox = await self.supervisor.ready()
            assert isinstance(sandbox, LiveSandbox)
            return await self._execute(sandbox, source, number, info, partial=partial, is_last=is_last)

        self._take(self.bridge.wait(run()))

    def run_command(self, piece: Line | Burst, number: int, info: Any) -> None:
        reply: dict[str, Any] = {"status": "ok"}

        async def execute(sandbox: LiveSandbox, source: str) -> bool:
            nonlocal reply
            reply = await self._execute(sandbox, source, number, info)
            return reply.get("status") == "ok"

        async def run() -> None:
            from fabric_kernel.commands.runner import run_line

            await run_line(self.supervisor, piece, execute)

        self._may_be_away = True
        self.bridge.wait(run())
        self._take(reply)

    @property
    def _is_open(self) -> bool:
        return self.of(self._shell) is self

    def _take(self, reply: dict[str, Any]) -> None:
        """Of what a sandbox may ask of a frontend, only two things pass, and both only show text."""
        payloads = reply.get("payload")
        for payload in payloads if isinstance(payloads, list) else ():
            match payload:
                case {"source": "page", "data": {"text/plain": str() as text}}:
                    self._page(text)
                case {"source": "set_next_input", "text": str() as text}:
                    self._shell.set_next_input(text, replace=bool(payload.get("replace")))
        if reply.get("status") != "ok":
            raise from_reply(reply)

    def _page(self, text: str) -> None:
        from IPython.core import page

        # A terminal's pager is a program, which a sandbox must not start.
        (page.page if hasattr(self._shell, "kernel") else page.display_page)({"text/plain": text})

    def _close(self, seconds: float) -> None:
        if not self._is_open or os.getpid() != self._pid:
            return
        del self._shell.fabric_extension
        self._hooks.close()
        with contextlib.suppress(KeyboardInterrupt):
            self.bridge.wait(self._end_everything(seconds))
        self.bridge.close()
        self._guard.remove()

    async def _begin_turn(self, number: int, info: Any) -> None:
        if info and info.store_history:
            self._turn.enter_context(self._screen.keeping_output(number, info.raw_cell))
        self._screen.begin_cell()
        self._turn.callback(self._screen.end_cell)
        await self._turn.enter_async_context(self.supervisor.turn(number))

    @contextlib.asynccontextmanager
    async def _around_host_code(self, number: int) -> AsyncIterator[None]:
        self._screen.begin_cell()
        self.supervisor.host_code_begins(number)
        async with self._host.using_files():
            yield
        if not self.supervisor.activity.in_cell:
            self._screen.end_cell()

    async def _execute(
        self,
        sandbox: LiveSandbox,
        source: str,
        number: int,
        info: Any,
        *,
        partial: bool = False,
        is_last: bool = True,
    ) -> dict[str, Any]:
        silent, stored = bool(info and info.silent), bool(info and info.store_history)
        content = {"code": source, "silent": silent, "store_history": stored and is_last}
        content |= {"user_expressions": {}, "allow_stdin": self._screen.allows_input, "stop_on_error": False}
        wishes = encode({"fabric": {"count": number, "partial": partial}})
        request = Message.new("shell", "execute_request", content)._replace(metadata=wishes)

        def on_start() -> None:
            self._screen.end_progress()
            self._screen.code_begins(sandbox)

        try:
            return (await self.supervisor.run_cell(sandbox, request, on_start, hidden=silent)).read()
        finally:
            self._screen.running_in = None

    def _pass_on_interrupt(self) -> bool:
        """The user may stop waiting for a sandbox that can't be reached; the interrupt still follows."""
        if sandbox := self._screen.running_in:
            with contextlib.suppress(FabricError):
                sandbox.interrupt()
        return bool(sandbox and not sandbox.trouble)

    async def _leave_sandbox(self) -> None:
        from fabric_kernel.commands.reports import way_back
        from fabric_kernel.supervisor import moves

        if sandbox := self.supervisor.sandbox:
            notes = way_back(await moves.stop(self.supervisor))
            state = "still runs" if read_record(sandbox.id) else "is stopped"
            self._screen.notice(
                " ".join([f"Sandbox {sandbox.id} {state}, and cells run on the host.", *notes])
            )

    async def _end_everything(self, seconds: float) -> None:
        async def end() -> None:
            await self._host.close()
            await self.supervisor.close()

        await asyncio.wait([Tasks(self._screen).start(end(), "Shutting down")], timeout=seconds)
