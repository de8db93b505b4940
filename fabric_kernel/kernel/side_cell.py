"""A cell that runs beside the notebook's own: in a subshell, or as a look while a long cell runs."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from fabric_kernel.commands.cells import Burst, Code, Line, split_cell
from fabric_kernel.commands.runner import read_line, run_command
from fabric_kernel.commands.spec import Call
from fabric_kernel.commands.table import COMMANDS
from fabric_kernel.config.log import explain
from fabric_kernel.errors import FabricError, UsageError
from fabric_kernel.kernel.console import Console
from fabric_kernel.kernel.sockets import Request
from fabric_kernel.sandbox.messages import Message, encode, now
from fabric_kernel.supervisor.frontend import Frontend
from fabric_kernel.supervisor.supervisor import Supervisor


class _SideFrontend(Frontend):
    def __init__(self, console: Console, request: Request) -> None:
        self._console, self._request = console, request

    def write(self, stream: str, text: str) -> None:
        self._console.publish("stream", {"name": stream, "text": text}, self._request.message.header)

    def show(self, bundle: dict[str, Any]) -> None:
        content = {"data": bundle, "metadata": {}, "transient": {}}
        self._console.publish("display_data", content, self._request.message.header)

    async def replay(self, kind: str, content: dict[str, Any]) -> None:
        self._console.publish(kind, content, self._request.message.header)
        await self._console.until_read()

    def taking_prompts(self) -> contextlib.AbstractContextManager[None]:
        return self._console.prompting_in(self._request)


def only_looks(supervisor: Supervisor, code: str) -> bool:
    """Whether the cell has nothing but commands that may run beside another cell."""
    try:
        pieces = split_cell(code)
        return bool(pieces) and all(
            isinstance(piece, Line) and read_line(piece, Call(supervisor)).only_looks for piece in pieces
        )
    except FabricError:
        return False


async def run(
    request: Request,
    console: Console,
    supervisor: Supervisor,
    count: int,
    execute: Callable[[Message], Awaitable[Message]],
) -> bool:
    """All of the exchange. `execute` runs code in the sandbox. Returns whether the cell succeeded."""
    message, content = request.message, request.message.read()
    reply: dict[str, Any] = {"status": "ok", "user_expressions": {}, "payload": []}
    metadata = {"started": now()}
    console.status("busy", request)
    code = str(content.get("code", ""))
    if not content.get("silent"):
        console.publish("execute_input", {"code": code, "execution_count": count}, message.header)
    try:
        with console.beside(request, None if only_looks(supervisor, code) else count):
            for piece in split_cell(code):
                if isinstance(piece, Code):
                    asked = content | {"code": piece.source, "stop_on_error": False}
                    wishes = encode({"fabric": {"count": count}})
                    reply = (await execute(message._replace(metadata=wishes, content=encode(asked)))).read()
                else:
                    await _look(supervisor, piece, console, request)
                if reply.get("status") != "ok":
                    break
    except Exception as error:
        explained = explain(error)
        reply = console.fail(request, type(explained).__name__, str(explained))
    status = reply.setdefault("status", "error")
    console.reply(request, reply | {"execution_count": count}, encode(metadata | {"status": status}))
    console.status("idle", request)
    return status == "ok"


async def _look(supervisor: Supervisor, line: Line | Burst, console: Console, request: Request) -> None:
    is_in_subshell = request.message.socket == "control" or request.message.header.get("subshell_id")
    call = Call(supervisor, beside=_SideFrontend(console, request), may_wait=not is_in_subshell)
    command = read_line(line, call)
    if not command.only_looks:
        allowed = ", ".join(name for name, each in COMMANDS.items() if each.only_looks)
        raise UsageError(f"Run `{command.magic}` in the notebook itself. A subshell takes only {allowed}.")
    await run_command(command, call)
