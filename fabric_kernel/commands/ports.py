"""`forward`: a sandbox's server, opened from this computer."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from fabric_kernel.commands.cards import Card, Table
from fabric_kernel.commands.spec import Argument, Call, Command, Flag, Result
from fabric_kernel.errors import UsageError

if TYPE_CHECKING:
    from fabric_kernel.supervisor.forwards import Forward


def _port(call: Call, name: str) -> int | None:
    text = call.get(name)
    if text is None or (name, text) == ("local", "0"):
        return None
    if not (re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 1 << 16):
        raise UsageError(f"'{text[:80]}' is not a port. Give a number from 1 to 65535.")
    return int(text)


def _describe(forward: Forward) -> dict[str, Any]:
    return {"port": forward.port, "local_port": forward.local_port, "url": forward.url}


async def _forward(call: Call) -> Result:
    forwards, port, local_port = call.supervisor.forwards, _port(call, "port"), _port(call, "local")
    if call.has("stop"):
        stopped = [each for each in forwards.by_port if port in (None, each)]
        for each in stopped:
            await forwards.stop(each)
        title = f"No longer forwarded: {', '.join(map(str, stopped))}" if stopped else "Nothing to stop"
        return Result({"stopped": stopped}, Card(title))
    if port is None:
        found = [_describe(forward) for forward in forwards.by_port.values()]
        table = Table(("port", "at"), [(str(each["port"]), each["url"]) for each in found])
        card = Card("Forwarded ports" if found else "No port is forwarded", [table])
        return Result({"forwards": found}, card)
    await call.supervisor.ready()
    forward = await forwards.open(port, local_port)
    notes = [f"It follows a handoff, and `%fabric forward {port} --stop` ends it."]
    return Result(_describe(forward), Card(f"Port {port} is at {forward.url}", notes=notes))


COMMANDS = (
    Command(
        "forward",
        "a sandbox's port on this computer's loopback; alone, the list",
        _forward,
        (Argument("port", optional=True), Argument("local", optional=True)),
        (Flag("stop", "stop forwarding PORT, or every port"),),
    ),
)
