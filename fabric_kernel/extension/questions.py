"""What a frontend asks between cells, answered by the sandbox where cells run. None starts a sandbox."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING, Any

from fabric_kernel.errors import FabricError
from fabric_kernel.sandbox.messages import Message

if TYPE_CHECKING:
    from fabric_kernel.commands.completion import Completion
    from fabric_kernel.extension.door import Door

_PATIENCE_SECONDS = 10.0


def complete(door: Door, code: str, cursor: int) -> Completion | None:
    """None if it is for the host's IPython to answer."""

    async def find() -> Completion | None:
        from fabric_kernel.commands import completion

        if (found := completion.complete(door.supervisor, code, cursor)) or not door.is_elsewhere:
            return found
        match await _ask(door, "complete", code=code, cursor_pos=cursor):
            case {"matches": list() as matches, "cursor_start": int() as start} if 0 <= start <= cursor:
                return completion.Completion([each for each in matches if isinstance(each, str)], start)
        return completion.Completion([], cursor)

    # A terminal completes in another thread, which must not hold up the next cell.
    return asyncio.run_coroutine_threadsafe(find(), door.bridge.loop).result()


def inspect(door: Door, code: str, cursor: int, detail: int) -> dict[str, Any]:
    reply = door.bridge.wait(_ask(door, "inspect", code=code, cursor_pos=cursor, detail_level=detail))
    return {"status": "ok", "found": bool(reply.get("found")), "data": reply.get("data", {}), "metadata": {}}


def evaluate(door: Door, expressions: dict[str, str]) -> Any:
    reply = door.bridge.wait(_ask(door, "execute", code="", silent=True, user_expressions=expressions))
    return reply.get("user_expressions", {})


async def _ask(door: Door, kind: str, **content: Any) -> dict[str, Any]:
    supervisor = door.supervisor
    if (box := supervisor.box) and box.kernel.running and not box.link.trouble:
        supervisor.touched(may_change=False)
        with contextlib.suppress(FabricError, TimeoutError):
            request = box.kernel.request(Message.new("shell", f"{kind}_request", content))
            return (await asyncio.wait_for(request, _PATIENCE_SECONDS)).read()
    return {}
