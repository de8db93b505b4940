"""The `ssh` provider."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fabric_kernel.providers.contract import Machine, Process, Provider, Request
from fabric_kernel.providers.ssh.remote import Remote
from fabric_kernel.providers.ssh.route import Route
from fabric_kernel.providers.ssh.system import in_terminal


class SshProvider(Provider):
    """Only attaches to a host. The sandbox is the agent and its folder, which are stopped over the link."""

    name = "ssh"
    summary = "any SSH host with Python 3.10+, as ssh://[user@]host[:port]"
    options = frozenset({"identity", "ssh_config"})
    isolated = False
    owns_machine = False

    def _route(self) -> Route:
        return Route.checked(self.target.address or "", self.target.identity, self.target.ssh_config)

    @functools.cached_property
    def _remote(self) -> Remote:
        return Remote(self._route(), self.host.reporter)

    def check_options(self) -> None:
        super().check_options()
        self._route()

    async def create(self, request: Request) -> Machine:
        self.host.reporter.progress(f"Connecting to {self._remote.route.address}")
        await self._remote.connect()
        return Machine(request.id)

    async def attach(self, machine: Machine) -> None:
        await self._remote.reconnect()

    async def spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        return await self._remote.spawn(argv)

    async def destroy(self, machine: Machine) -> None:
        """The host is not Fabric's to end."""

    def terminal_command(self, machine: Machine, argv: Sequence[str]) -> Sequence[str]:
        return in_terminal(self._route(), argv)

    async def close(self) -> None:
        if "_remote" in vars(self):
            await self._remote.close()
