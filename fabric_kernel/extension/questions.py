"""What a frontend asks between cells, answered by the sandbox where cells run. None starts a sandbox."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING, Any

from fabric_kernel.errors import FabricError
from fabric_kernel.extension.extension import Extension
from fabric_kernel.sandbox.messages import Message

if TYPE_CHECKING:
    from fabric_kernel.commands.completion import Completion

_PATIENCE_SECONDS = 10.0


def complete(extension: Extension, code: str, cursor: int) -> Completion | None:
    """None if it is for the host's IPython to answer."""

    async def find() -> Completion | None:
        from fabric_kernel.commands import completion

        if (found := completion.complete(extension.supervisor, code, cursor)) or not extension.is_elsewhere:
            return found
        match await _ask(extension, "complete", code=code, cursor_pos=cursor):
            case {"matches": list() as matches, "cursor_start": int() as start} if 0 <= start <= cursor:
                return completion.Completion([each for each in matches if isinstance(each, str)], start)
        return completion.Completion([], cursor)

    # A terminal completes in another thread, which must not hold up the next cell.
    return asyncio.run_coroutine_threadsafe(find(), extension.bridge.loop).result()


def inspect(extension: Extension, code: str, cursor: int, detail: int) -> dict[str, Any]:
    reply = extension.bridge.wait(
        _ask(extension, "inspect", code=code, cursor_pos=cursor, detail_level=detail)
    )
    return {"status": "ok", "found": bool(reply.get("found")), "data": reply.get("data", {}), "metadata": {}}


def evaluate(extension: Extension, expressions: dict[str, str]) -> Any:
    reply = extension.bridge.wait(
        _ask(extension, "execute", code="", silent=True, user_expressions=expressions)
    )
    return reply.get("user_expressions", {})


async def _ask(extension: Extension, kind: str, **content: Any) -> dict[str, Any]:
    supervisor = extension.supervisor
    if (sandbox := supervisor.sandbox) and sandbox.has_kernel and sandbox.is_connected:
        supervisor.activity.touch()
        with contextlib.suppress(FabricError, TimeoutError):
            request = sandbox.ask(Message.new("shell", f"{kind}_request", content))
            return (await asyncio.wait_for(request, _PATIENCE_SECONDS)).read()
    return {}
