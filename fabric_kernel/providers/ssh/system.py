"""The system's `ssh`, which alone can use a login that the user holds open on a control socket."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from fabric_kernel.providers.contract import Process
from fabric_kernel.providers.processes import LocalProcess
from fabric_kernel.providers.ssh.route import KEEPALIVE_SECONDS, Route
from fabric_kernel.providers.ssh.shell import portable_command

# Whatever the config says, code on the host gets no way back to this computer.
_ALWAYS = (
    "ForwardAgent=no",
    "ForwardX11=no",
    "ClearAllForwardings=yes",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
)


def _ssh(route: Route, mode: str, settings: Sequence[str] = ()) -> list[str]:
    address = route.address
    settings = [*_ALWAYS, *settings, *(["IdentitiesOnly=yes"] if route.identity else [])]
    flags = {"-F": route.config_file, "-i": route.identity, "-l": address.user, "-p": address.port}
    given = [f"{flag}{value}" for flag, value in flags.items() if value]
    return ["ssh", mode, *(f"-o{setting}" for setting in settings), *given, "--", address.host]


def in_terminal(route: Route, argv: Sequence[str]) -> list[str]:
    """The command on this computer that runs `argv` on the host, in the user's terminal."""
    return [*_ssh(route, "-t"), portable_command(f"exec {shlex.join(argv)}")]


class SystemSsh:
    def __init__(self, route: Route, connect_seconds: int, may_be_master: bool) -> None:
        settings = [
            "BatchMode=yes",
            "LogLevel=ERROR",
            f"ConnectTimeout={connect_seconds}",
            f"ServerAliveInterval={KEEPALIVE_SECONDS}",
        ]
        if not may_be_master:
            # A master that ended with our process would take the user's own logins with it.
            settings.append("ControlMaster=no")
        self._argv = _ssh(route, "-T", settings)

    async def execute(self, command: str) -> Process:
        return await LocalProcess.start([*self._argv, command])
