"""Subshells, which answer beside a running cell. Their ids are the host's, so they outlive a handoff."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from fabric_kernel.errors import FabricError
from fabric_kernel.kernel.console import Console
from fabric_kernel.kernel.sockets import Request
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message
from fabric_kernel.supervisor.supervisor import Supervisor

CONTROL_REQUESTS = frozenset(f"{verb}_subshell_request" for verb in ("create", "delete", "list"))
FEATURE = "kernel subshells"
# A sandbox that does not answer must not hold up a page that is loading.
_INNER_SECONDS = 1.0


class Subshell:
    """Serves its requests in order."""

    def __init__(self) -> None:
        self.id = str(uuid.uuid4())
        self.turn = asyncio.Lock()
        self.failures = 0
        """How many of its cells have failed such that the cells queued behind them must not run."""
        self.inner: tuple[tuple[str, int], str | None] | None = None
        """A kernel process, and the subshell there that stands for this one."""


class Subshells:
    def __init__(self, console: Console, supervisor: Supervisor) -> None:
        self._console, self._supervisor = console, supervisor
        self._by_id: dict[str, Subshell] = {}
        self._of_control = Subshell()

    def control(self, request: Request) -> None:
        kind, content, inner = request.message.kind, dict[str, Any](status="ok"), None
        if kind == "create_subshell_request":
            subshell = Subshell()
            self._by_id[subshell.id], content["subshell_id"] = subshell, subshell.id
            inner = self._create_inner(subshell)
        elif kind == "list_subshell_request":
            content["subshell_id"] = list(self._by_id)
        elif deleted := self._by_id.pop(name := str(request.message.read().get("subshell_id")), None):
            inner = self._delete_inner(deleted)
        else:
            content = _unknown(name)
        tasks = self._supervisor.tasks

        async def answer() -> None:
            if inner:
                await asyncio.wait([tasks.start(inner, "A subshell's thread")], timeout=_INNER_SECONDS)
            self._console.answer(request, content)

        tasks.start(answer(), "A request about subshells")

    def receive(self, request: Request, serve: Callable[[Request, Subshell], Awaitable[None]]) -> None:
        """Have `serve` called with a request that names a subshell, once it is that request's turn.

        Code on the control channel runs beside the main shell too, so it has a subshell that is not listed.
        """
        name = str(request.message.header.get("subshell_id"))
        subshell = self._of_control if request.message.socket == "control" else self._by_id.get(name)
        if subshell is None:
            takes_reply = request.message.kind.endswith("_request")
            self._console.answer(request, _unknown(name) if takes_reply else None)
            return
        failures = subshell.failures

        async def in_turn() -> None:
            async with subshell.turn:
                if subshell.failures > failures and request.message.kind == "execute_request":
                    self._console.abort(request)
                else:
                    await serve(request, subshell)

        self._supervisor.tasks.start(in_turn(), "A subshell's request")

    async def address(self, message: Message, subshell: Subshell, sandbox: LiveSandbox) -> Message:
        """`message` as that sandbox's kernel must get it. One without subshells runs it in its main shell."""
        inner_id = await _inner_of(subshell, sandbox)
        return message._replace(socket="shell", header=message.header | {"subshell_id": inner_id})

    async def _create_inner(self, subshell: Subshell) -> None:
        """If no kernel process runs now, the subshell's first request does this."""
        async with subshell.turn:
            if (sandbox := self._supervisor.sandbox) and sandbox.has_kernel:
                with contextlib.suppress(FabricError):
                    await _inner_of(subshell, sandbox)

    async def _delete_inner(self, subshell: Subshell) -> None:
        async with subshell.turn:
            sandbox, (process, inner_id) = self._supervisor.sandbox, subshell.inner or (None, None)
            if inner_id and sandbox and sandbox.has_kernel and process == _process_of(sandbox):
                with contextlib.suppress(FabricError):  # The thread has ended with its process.
                    await _ask(sandbox, "delete_subshell", subshell_id=inner_id)


def for_main_shell(message: Message) -> Message:
    if not message.header.get("subshell_id"):
        return message
    return message._replace(header=message.header | {"subshell_id": None})


async def _inner_of(subshell: Subshell, sandbox: LiveSandbox) -> str | None:
    if not subshell.inner or subshell.inner[0] != _process_of(sandbox):
        inner_id = None
        if FEATURE in (await _ask(sandbox, "kernel_info")).get("supported_features", ()):
            inner_id = str((await _ask(sandbox, "create_subshell")).get("subshell_id"))
        subshell.inner = _process_of(sandbox), inner_id
    return subshell.inner[1]


def _process_of(sandbox: LiveSandbox) -> tuple[str, int]:
    return sandbox.id, sandbox.kernels_started


async def _ask(sandbox: LiveSandbox, kind: str, **content: str) -> dict[str, Any]:
    return (await sandbox.ask(Message.new("control", f"{kind}_request", content))).read()


def _unknown(name: str) -> dict[str, Any]:
    error = {"ename": "UnknownSubshellError", "evalue": f"Unknown subshell_id {name!r}", "traceback": []}
    return {"status": "error", **error}
