"""What a command is."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fabric_kernel.commands.cards import Card
from fabric_kernel.commands.cells import Line
from fabric_kernel.config.options import Pair
from fabric_kernel.config.target import Target
from fabric_kernel.errors import UsageError
from fabric_kernel.sandbox.following import follow
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.supervisor.frontend import Frontend
from fabric_kernel.supervisor.supervisor import Supervisor

Kind = Literal[
    "word",
    "target",
    "cluster",
    "snapshot",
    "host-path",
    "sandbox-path",
    "sandbox",
    "job",
    "cell",
    "command",
    "shell",
]
"""Says how a value completes, and whether `{name}` expands in it. `shell` takes the rest of the line."""

Execute = Callable[[LiveSandbox, str], Awaitable[bool]]
"""A frontend's way to run code in a sandbox as part of the present cell. Returns whether it succeeded."""


class Argument(NamedTuple):
    name: str
    kind: Kind = "word"
    optional: bool = False
    repeats: bool = False
    """It takes all the remaining words."""

    @property
    def usage(self) -> str:
        word = self.name.upper() + "..." * self.repeats
        return f"[{word}]" if self.optional else word


class Flag(NamedTuple):
    name: str
    help: str
    metavar: str | None = None
    """None for a switch. In [brackets], the value may be left out, and is then ""."""
    kind: Kind = "word"
    aliases: tuple[str, ...] = ()

    @property
    def spellings(self) -> tuple[str, ...]:
        return (f"--{self.name}", *self.aliases)


JSON = Flag("json", "print the result as one JSON object")
TRUST = Flag("trust", "load state that has been in an isolated sandbox on this computer")


class Result(NamedTuple):
    data: dict[str, Any]
    card: Card | None


@dataclass
class Call:
    """One use of a command."""

    supervisor: Supervisor
    values: dict[str, list[str]] = field(default_factory=dict)
    """By argument or flag, in the order given. A switch has the value "true"."""
    options: list[Pair] = field(default_factory=list)
    """Target options."""
    expanded: set[str] = field(default_factory=set)
    """The arguments that a variable's value went into."""
    body: str = ""
    """The rest of a `%%fabric` cell."""
    execute: Execute | None = None
    beside: Frontend | None = None
    """Shows the result of a command that runs beside another cell."""
    may_wait: bool = True
    """False in a subshell, which is there to answer at once."""
    command_of: Callable[[Line], Command] | None = None
    """Reads another line as this one was read."""

    @property
    def is_beside_a_cell(self) -> bool:
        return self.beside is not None

    @property
    def frontend(self) -> Frontend:
        return self.beside or self.supervisor.frontend

    @property
    def session(self) -> HostSession:
        return self.supervisor.session

    def __getitem__(self, name: str) -> str:
        return self.values[name][-1]

    def get(self, name: str) -> str | None:
        return self.values[name][-1] if name in self.values else None

    def has(self, name: str) -> bool:
        return name in self.values

    async def target(self, name: str) -> Target:
        """For the notebook's code, and so with the limit on the network and the secrets that it has now."""
        target, sandbox = await self.fresh_target(name), await self.supervisor.started()
        source = getattr(sandbox or self.supervisor.absence, "target", None)
        if source is None:
            return target
        followed = follow(target, source, dict(self.options), self.session.root)
        return target if target.provider == "host" else followed

    async def fresh_target(self, name: str) -> Target:
        if name.lower() != "host":
            return await self.session.resolve(name, self.options)
        if self.supervisor.host is None:
            raise UsageError(
                "`host` is the shell that loaded the extension. On this kernel use `subprocess`."
            )
        if any((field, text.lower()) != ("network", "true") for field, text in self.options):
            raise UsageError("`host` takes no options. Leave them out.")
        return Target("host")

    async def sandbox(self) -> LiveSandbox:
        """The current sandbox, for a command that makes no sense without one."""
        runtime = await self.supervisor.ready()
        if not isinstance(runtime, LiveSandbox):
            raise UsageError(
                "Cells run on the host now, not in a sandbox. `%fabric handoff TARGET` starts one."
            )
        return runtime


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    run: Callable[[Call], Awaitable[Result]]
    arguments: tuple[Argument, ...] = ()
    flags: tuple[Flag, ...] = ()
    takes_options: bool = False
    """Whether the options of a target may follow."""
    only_looks: bool = False
    """It changes nothing and needs no idle kernel, so it may run beside a cell."""

    @property
    def usage(self) -> str:
        return " ".join([self.name, *(each.usage for each in self.arguments)])

    @property
    def magic(self) -> str:
        """The usage, as it is typed in a cell."""
        return self.usage if self.name.startswith("%") else f"%fabric {self.usage}"
