"""The `ssh` provider."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence

from fabric_kernel.config.home import home_folder
from fabric_kernel.config.target import Target
from fabric_kernel.providers.contract import Machine, Process, Provider, Request
from fabric_kernel.providers.ssh import account
from fabric_kernel.providers.ssh.nodes import ASK_NODE, Nodes, node_handle
from fabric_kernel.providers.ssh.route import Route


class SshProvider(Provider):
    """Only attaches to a host. The sandbox is the agent and its folder, which are stopped over the link."""

    name = "ssh"
    summary = "any SSH host with Python 3.10+, as ssh://[user@]host[:port]"
    options = frozenset({"identity", "ssh_config", "home"})
    isolated = False
    owns_machine = False
    disk_lasts = True

    def _route(self) -> Route:
        return Route.checked(self.target.address or "", self.target.identity, self.target.ssh_config)

    @functools.cached_property
    def _nodes(self) -> Nodes:
        return Nodes(self._route(), self.host.reporter)

    def check_options(self) -> None:
        super().check_options()
        self._route()

    async def create(self, request: Request) -> Machine:
        remote, reporter = self._nodes.remote, self.host.reporter
        host = str(remote.route.address)
        reporter.progress(f"Connecting to {host}")
        script = ASK_NODE + account.ASK_LOGIND + account.FIND_HOME
        fallbacks = (*account.SHARED_FALLBACKS, *account.OWN_DISK_FALLBACKS)
        facts = await account.ask(remote.spawn, script, self.target.home or "", *fallbacks)
        home = account.chosen_home(facts, self.target.home, host, reporter)
        warning = account.logout_warning(facts, host)
        # Most hosts remove shared memory, and most notebooks use none.
        if warning and (facts.get("KillUserProcesses") == "yes" or _is_news(warning)):
            reporter.notice(warning)
        return Machine(request.id, node_handle(facts) | {"own_scope": "scopes" in facts}, home=home)

    async def attach(self, machine: Machine) -> None:
        await self._nodes.reconnect(machine)

    async def spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        own_scope = machine.handle.get("own_scope")
        return await self._nodes.spawn(machine, account.in_own_scope(argv) if own_scope else argv)

    async def destroy(self, machine: Machine) -> None:
        """The host is not Fabric's to end."""

    def way_to_disk(self, machine: Machine) -> tuple[Target, Machine]:
        """Any node behind the host's name will do."""
        return self.target, Machine(machine.id, home=machine.home)

    def terminal_command(self, machine: Machine, argv: Sequence[str]) -> Sequence[str]:
        return self._nodes.terminal_command(argv)

    async def close(self) -> None:
        if "_nodes" in vars(self):
            await self._nodes.remote.close()


def _is_news(warning: str) -> bool:
    """True once for each warning on this computer."""
    mark = home_folder("ssh") / f"told-{hashlib.sha256(warning.encode()).hexdigest()[:16]}"
    was_told = mark.exists()
    mark.touch()
    return not was_told
