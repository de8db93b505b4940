"""All the commands, and the help that is made from them."""

from __future__ import annotations

from fabric_kernel.commands import (
    clusters,
    files,
    jobs,
    lifetimes,
    output,
    ports,
    prepare,
    rebuild,
    snapshots,
    status,
    targets,
)
from fabric_kernel.commands.bursts import BURST
from fabric_kernel.commands.cards import Card, Table
from fabric_kernel.commands.parser import all_flags
from fabric_kernel.commands.spec import Argument, Call, Command, Result
from fabric_kernel.errors import UsageError, did_you_mean
from fabric_kernel.providers.registry import provider_names


async def _help(call: Call) -> Result:
    if name := call.get("command"):
        return _help_on(BURST if name.lower() in (BURST.name, "%%", "burst") else find_command(name))
    data = [{"name": each.name, "usage": each.usage, "summary": each.summary} for each in _listed()]
    return Result({"commands": data}, Card("Fabric runs cells in a sandbox", [_overview()], [_MORE]))


def _help_on(command: Command) -> Result:
    flags = {
        f"{', '.join(flag.spellings)} {flag.metavar or ''}".strip(): flag.help for flag in all_flags(command)
    }
    rows = [(f"`{flag}`", text) for flag, text in flags.items()]
    data = {"name": command.name, "usage": command.usage, "summary": command.summary, "options": flags}
    return Result(data, Card(f"`{command.magic}`: {command.summary}", [Table(None, rows)]))


def _listed() -> list[Command]:
    return [*COMMANDS.values(), BURST]


def _overview() -> Table:
    return Table(None, [(f"`{each.usage}`", each.summary) for each in _listed()], "Commands")


async def _status_and_help(call: Call) -> Result:
    data, card = await status.STATUS.run(call)
    assert card
    return Result(data, Card(card.title, [*card.tables, _overview()], [*card.notes, _MORE]))


_MORE = "`%fabric help COMMAND` shows a command's options. Any command takes `--json`."
_BARE = Command("status", status.STATUS.summary, _status_and_help, only_looks=True)
_HELP = Command(
    "help",
    "these commands, or one's options",
    _help,
    (Argument("command", "command", True),),
    only_looks=True,
)

COMMANDS = {
    command.name: command
    for group in (
        status,
        output,
        targets,
        prepare,
        rebuild,
        files,
        snapshots,
        jobs,
        lifetimes,
        ports,
        clusters,
    )
    for command in group.COMMANDS
} | {"help": _HELP}
FOR_TERMINALS = ("setup", "doctor", "init", "config", "create", "run", "shell", "gc")


def find_command(name: str) -> Command:
    if command := COMMANDS.get(name.lower()) if name else _BARE:
        return command
    if name.lower() in FOR_TERMINALS:
        raise UsageError(f"'{name}' is a command for a terminal. Run `fabric {name.lower()}` there.")
    if name.lower() in ("local", *provider_names()) or "://" in name:
        raise UsageError(
            f"'{name[:80]}' is a target, not a command. Put `handoff` or `use` before it, "
            "or write %%fabric for one cell."
        )
    fix = did_you_mean(name, COMMANDS) or " `%fabric help` lists the commands."
    raise UsageError(f"There is no command '{name[:80]}'.{fix}")
