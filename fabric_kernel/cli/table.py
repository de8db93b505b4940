"""The commands that a terminal has, how their words are read, and their help."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from fabric_kernel.cli import doctor, sandboxes, setup
from fabric_kernel.commands import housekeeping, jobs, lifetimes, snapshots, status
from fabric_kernel.commands.cards import Card, Table
from fabric_kernel.commands.parser import all_flags, parse
from fabric_kernel.commands.spec import Call, Command
from fabric_kernel.errors import UsageError, did_you_mean

_ORDER = (
    *("setup", "doctor", "providers", "init", "allow", "config", "create", "exec", "run", "shell"),
    *("list", "detach", "stop", "jobs", "logs", "cancel", "snapshots", "export", "import", "forget", "gc"),
)
# A terminal has no current sandbox, so its own `detach` and `stop` come last and win.
_GROUPS = (status, snapshots, lifetimes, jobs, housekeeping, setup, doctor, sandboxes)
_ALL = {command.name: command for group in _GROUPS for command in group.COMMANDS}
COMMANDS = {name: _ALL[name] for name in _ORDER}

_MAY_FOLLOW_A_COMMAND = ("--id", "--provider", "--json")


def find_command(name: str) -> Command:
    if command := COMMANDS.get(name.lower()):
        return command
    from fabric_kernel.commands.table import COMMANDS as MAGICS

    if name.lower() in MAGICS.keys() - {"help"}:
        nearest = did_you_mean(name, ["snapshots"]) or " `fabric list` shows the live sandboxes."
        raise UsageError(f"'{name}' is a command for a notebook: `%fabric {name.lower()}`.{nearest}")
    if any(
        name.partition("=")[0] in flag.spellings for each in COMMANDS.values() for flag in all_flags(each)
    ):
        raise UsageError(
            f"{name.partition('=')[0]} is an option. Put a command before it; `fabric --help` lists them."
        )
    fix = did_you_mean(name, [*COMMANDS, "--help", "--version"]) or " `fabric --help` lists the commands."
    raise UsageError(f"There is no command '{name[:80]}'.{fix}")


def read_words(command: Command, words: Sequence[str], call: Call) -> None:
    """Fill `call` by the grammar of the `%fabric` line."""
    parse(command, " ".join(map(_quoted, words)), call)
    if not any(argument.kind == "shell" and call.has(argument.name) for argument in command.arguments):
        return
    first, *rest = shlex.split(call["command"])
    flag = rest[0].partition("=")[0] if rest and "--" not in words else ""
    if flag in _MAY_FOLLOW_A_COMMAND or (flag.startswith("-") and re.search(r"\s", first)):
        call.values.clear()
        call.options.clear()
        read_words(command, [*words[: -len(rest) - 1], *rest, "--", first], call)
    elif not rest:
        call.values["command"] = [first]


def _quoted(word: str) -> str:
    flag, equals, value = word.partition("=")
    return f"{flag}={shlex.quote(value)}" if equals and re.fullmatch(r"--[\w-]+", flag) else shlex.quote(word)


def in_terminal_words(text: str) -> str:
    """Advice that names a magic names the command instead, where there is one."""
    text = re.sub(r"`%fabric help (\w+)`", r"`fabric \1 --help`", text)
    text = text.replace("`%fabric allow` or ", "")
    return re.sub(rf"`%(?=fabric ({'|'.join(COMMANDS)})\b)", "`", text)


def overview() -> str:
    commands = Table(None, [(each.usage, each.summary) for each in COMMANDS.values()], "\nCommands:")
    notes = ["", "`fabric COMMAND --help` shows a command's options. Any command takes --json."]
    return Card("usage: fabric [--help] [--version] COMMAND [OPTIONS]", [commands], notes).text()


def help_on(command: Command) -> str:
    rows = [(f"{', '.join(flag.spellings)} {flag.metavar or ''}", flag.help) for flag in all_flags(command)]
    name, _, arguments = command.usage.partition(" ")
    usage = f"usage: fabric {name} [OPTIONS] {arguments}".strip()
    summary = command.summary[0].upper() + command.summary[1:]
    return Card(f"{usage}\n\n{summary}.", [Table(None, rows, "\nOptions:")]).text()
