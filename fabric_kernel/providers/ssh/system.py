"""The system's `ssh`, which alone can use a login that the user holds open on a control socket."""

from __future__ import annotations

from fabric_kernel.providers.contract import Process
from fabric_kernel.providers.processes import LocalProcess
from fabric_kernel.providers.ssh.route import KEEPALIVE_SECONDS, Route


class SystemSsh:
    def __init__(self, route: Route, connect_seconds: int, may_be_master: bool) -> None:
        settings = [
            "BatchMode=yes",
            "ForwardAgent=no",
            "ForwardX11=no",
            "ClearAllForwardings=yes",
            "PermitLocalCommand=no",
            "RemoteCommand=none",
            "LogLevel=ERROR",
            f"ConnectTimeout={connect_seconds}",
            f"ServerAliveInterval={KEEPALIVE_SECONDS}",
        ]
        if not may_be_master:
            # A master that ended with our process would take the user's own logins with it.
            settings.append("ControlMaster=no")
        if route.identity:
            settings.append("IdentitiesOnly=yes")
        address = route.address
        flags = {"-F": route.config_file, "-i": route.identity, "-l": address.user, "-p": address.port}
        self._argv = ["ssh", "-T", *(f"-o{setting}" for setting in settings)]
        self._argv += [f"{flag}{value}" for flag, value in flags.items() if value]
        self._argv += ["--", address.host]

    async def execute(self, command: str) -> Process:
        return await LocalProcess.start([*self._argv, command])
