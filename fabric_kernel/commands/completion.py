"""Tab completion on a `%fabric` line. It starts no sandbox and calls no service."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shlex
from typing import NamedTuple

from fabric_kernel.commands.bursts import BURST
from fabric_kernel.commands.parser import all_flags
from fabric_kernel.commands.spec import Command, Kind
from fabric_kernel.commands.table import COMMANDS
from fabric_kernel.config.ssh_hosts import configured_hosts
from fabric_kernel.config.values import split_words
from fabric_kernel.errors import FabricError
from fabric_kernel.jobs.record import all_jobs
from fabric_kernel.providers.registry import provider_names
from fabric_kernel.sandbox.lifetime.record import all_records
from fabric_kernel.supervisor.supervisor import Supervisor

_LINE = re.compile(r"""(%%?)fabric[ \t]+(.*?)("[^"]*|'[^']*|[^\s"']*)""")


class Completion(NamedTuple):
    matches: list[str]
    start: int
    """Where the text that they replace begins."""


def complete(supervisor: Supervisor, code: str, cursor: int) -> Completion | None:
    """None if the cursor is not after `%fabric `."""
    match = _LINE.fullmatch(code[:cursor].rpartition("\n")[2][:2000])
    if match is None:
        return None
    typed, choices = match[3].lstrip("\"'"), []
    with contextlib.suppress(FabricError, OSError):
        words = split_words(match[2])
        if match[1] == "%%":
            choices = _after(supervisor, BURST, words, typed)
        elif not words:
            choices = list(COMMANDS)
        elif command := COMMANDS.get(words[0]):
            choices = _after(supervisor, command, words[1:], typed)
    fitting = [choice for choice in dict.fromkeys(choices) if choice.startswith(typed)]
    return Completion([_quoted(choice) for choice in fitting], cursor - len(match[3]))


def _quoted(choice: str) -> str:
    return shlex.quote(choice) if re.search(r"""[\s"'#\\]""", choice) else choice


def _after(supervisor: Supervisor, command: Command, words: list[str], typed: str) -> list[str]:
    flags = {spelling: flag for flag in all_flags(command) for spelling in flag.spellings}
    waiting, expected = list(command.arguments), None
    for word in words:
        if expected and not (word.startswith("-") and "[" in (expected.metavar or "")[:1]):
            expected = None
        elif word.startswith("-"):
            expected = flags[word] if word in flags and flags[word].metavar else None
        else:
            waiting = waiting[1:]
    if expected and not typed.startswith("-"):
        literals = [word for word in (expected.metavar or "").split("|") if word.islower()]
        return literals + _values(
            supervisor, "host-path" if expected.metavar == "FILE" else expected.kind, typed
        )
    return (
        _values(supervisor, waiting[0].kind, typed) if waiting and not typed.startswith("-") else list(flags)
    )


def _values(supervisor: Supervisor, kind: Kind, typed: str) -> list[str]:
    session = supervisor.session
    match kind:
        case "command":
            return [*COMMANDS, BURST.name]
        case "target":
            providers = ["ssh://" if name == "ssh" else name for name in provider_names()]
            login = re.match(r"(ssh|slurm)://([^@]*@)?", typed)
            scheme = login[0] if login else "ssh://"
            return [
                *session.project().target_names,
                "local",
                *(["host"] if supervisor.host else []),
                *providers,
                *(f"{scheme}{host}" for host in configured_hosts()),
            ]
        case "cluster":
            return ["stop", *(name for name in _values(supervisor, "target", typed) if name != "host")]
        case "snapshot":
            return [summary.name for summary in reversed(session.store.list(session.root))]
        case "cell":
            return [str(cell.number) for cell in supervisor.frontend.outputs.newest_first()]
        case "job":
            return [job.name for job in reversed(all_jobs(session.root))]
        case "sandbox":
            return [name for record in all_records() for name in (record.id, record.target.name) if name]
        case "host-path" | "sandbox-path":
            found = sorted(glob.glob(glob.escape(typed) + "*", root_dir=session.folder))[:200]
            return [path + "/" * os.path.isdir(session.folder / path) for path in found]
    return []
