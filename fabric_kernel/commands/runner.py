"""Runs one `%fabric` line, for any frontend."""

from __future__ import annotations

import json

from fabric_kernel import stopwatch
from fabric_kernel.commands.bursts import BURST
from fabric_kernel.commands.cells import Burst, Line
from fabric_kernel.commands.expansion import expand
from fabric_kernel.commands.parser import first_word, parse
from fabric_kernel.commands.spec import Call, Command, Execute, Result
from fabric_kernel.commands.table import COMMANDS, find_command
from fabric_kernel.config.log import explain
from fabric_kernel.errors import FabricError, UsageError
from fabric_kernel.providers.registry import provider_names
from fabric_kernel.supervisor.supervisor import Supervisor


async def run_line(supervisor: Supervisor, line: Line | Burst, execute: Execute | None = None) -> None:
    """Show the result through the supervisor's frontend. Raises only `FabricError`."""
    call = Call(supervisor, execute=execute)
    await run_command(read_line(line, call), call)


def read_line(line: Line | Burst, call: Call) -> Command:
    """Fill `call`, and return the command that it is for."""
    call.command_of = lambda other: read_line(other, Call(call.supervisor))
    name, rest = first_word(line.text)
    if isinstance(line, Burst):
        if name.lower() in COMMANDS and name.lower() not in provider_names():
            raise UsageError(
                f"`{name}` is a command, so it takes one percent sign: `%fabric {line.text[:80]}`. "
                "`%%fabric TARGET` runs a cell elsewhere."
            )
        command, call.body = BURST, line.body
        parse(command, line.text, call)
    else:
        command = _parse_line(name, rest, call)
    if call.has("help"):
        command, call.values["command"] = find_command("help"), [command.name]
    return command


def _parse_line(name: str, rest: str, call: Call) -> Command:
    if name in ("--help", "-h", "?"):
        name = "help"
    elif name.endswith("?"):
        name, rest = "help", name.rstrip("?")
    elif name == "--json" and first_word(rest)[0]:
        (name, rest), call.values["json"] = first_word(rest), ["true"]
    command = find_command("" if name == "--json" else name)
    parse(command, f"{name}{rest}" if name == "--json" else rest, call)
    return command


async def result_of(command: Command, call: Call) -> Result:
    try:
        if not call.is_beside_a_cell:  # Variables can't be looked up while a cell runs.
            await expand(command, call)
        with stopwatch.started():
            return await command.run(call)
    except FabricError:
        raise
    except Exception as error:
        raise explain(error) from error


async def run_command(command: Command, call: Call) -> None:
    frontend = call.frontend
    try:
        result = await result_of(command, call)
    finally:
        frontend.end_progress()
    if call.has("json"):
        frontend.write("stdout", json.dumps(result.data) + "\n")
    elif result.card:
        frontend.show(result.card.bundle())
