"""Connections through the system's `ssh`."""

from __future__ import annotations

import dataclasses
import os
import socket
from pathlib import Path

from fabric_kernel.providers.contract import Process
from fabric_kernel.providers.processes import LocalProcess
from fabric_kernel.providers.ssh.config import HostConfig, ssh_command
from fabric_kernel.providers.ssh.login import Login
from fabric_kernel.providers.ssh.master import Master
from fabric_kernel.providers.ssh.prompts import Prompts


class ControlSocket:
    """Runs commands over a login that a control master holds: the user's own, or else `master`."""

    def __init__(self, config: HostConfig, path: Path, master: Master | None = None) -> None:
        self._config, self._path, self._master = config, path, master

    @classmethod
    async def log_in(cls, config: HostConfig, prompts: Prompts) -> ControlSocket:
        master = await Login(config, prompts).run(await _options(config))
        if prompts.needed_typing:
            master.share(config.route)
        return cls(config, master.socket, master)

    @classmethod
    def of_user(cls, config: HostConfig) -> ControlSocket | None:
        path = config.get("controlpath")
        return cls(config, Path(path)) if path and not config.route.node else None

    @classmethod
    def of_another_sandbox(cls, config: HostConfig) -> ControlSocket | None:
        master = Master.shared_for(config.route)
        return cls(config, master.socket, master) if master else None

    @property
    def is_open(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(str(self._path)) == 0

    def command(self, *flags: str) -> list[str]:
        # With no config and a proxy that fails, `ssh` can't log in by itself when the master has gone.
        variables = [f"-oSendEnv={pattern}" for pattern in self._config.all("sendenv")]
        control = ["-S", str(self._path).replace("%", "%%"), "-oProxyCommand=false"]
        return ["ssh", "-F", os.devnull, *flags, *control, *variables, "--", self._config.route.address.host]

    async def execute(self, command: str) -> Process:
        return await LocalProcess.start([*self.command("-T"), command])

    async def close(self) -> None:
        if self._master:
            await self._master.release()


class SeparateLogins:
    """Logs in for each command, without prompts. Windows's `ssh` has no control sockets."""

    is_open = True

    def __init__(self, argv: list[str]) -> None:
        self._argv = argv

    @classmethod
    async def to(cls, config: HostConfig) -> SeparateLogins:
        options = await _options(config)
        options |= {"BatchMode": "yes", "LogLevel": "ERROR", "ConnectTimeout": config.connect_seconds}
        return cls(ssh_command(config.route, "-T", ControlPath="none", **options))

    async def execute(self, command: str) -> Process:
        return await LocalProcess.start([*self._argv, command])

    async def close(self) -> None:
        """Each command's connection ends with that command."""


async def _options(config: HostConfig) -> dict[str, object]:
    options, route = config.overrides(), config.route
    if route.shares_key_with and not config.has_known_key:
        other = await HostConfig.read(dataclasses.replace(route, address=route.shares_key_with))
        options["HostKeyAlias"] = other.key_name
    return options
