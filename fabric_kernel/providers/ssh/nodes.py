"""Finds the node that a sandbox runs on, when several machines answer to one name."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Literal

from fabric_kernel.config.log import log
from fabric_kernel.errors import ProviderError, TransientError
from fabric_kernel.providers.contract import Machine, Process
from fabric_kernel.providers.ssh.account import Facts, Spawn, ask
from fabric_kernel.providers.ssh.address import Address
from fabric_kernel.providers.ssh.remote import Remote
from fabric_kernel.providers.ssh.route import CONNECT_SECONDS, Route
from fabric_kernel.providers.ssh.shell import in_any_shell, printable, start_in_shell
from fabric_kernel.reporter import Reporter

_MORE_LOGINS = 6

ASK_NODE = 'echo "node=$(uname -n)"; echo "endpoint=${SSH_CONNECTION#* * }"\n'
# $1 is the sandbox's id, $2 its node and $3 Fabric's folder. The agent's socket is on its node alone.
_LOOK_FOR_SANDBOX = (
    ASK_NODE
    + """
for socket in /tmp/"$1"-*/agent; do [ -S "$socket" ] && echo agent=yes; done
[ -d "${3:-${XDG_CACHE_HOME:-$HOME/.cache}/fabric-kernel}/sandboxes/$1" ] && echo files=yes
"""
)
_RESOLVE = 'getent ahosts "$1" >/dev/null; echo "code=$?"'
_NO_SUCH_NAME = "2"
_ON_NODE = '[ "$(uname -n)" = "$0" ] || { echo "this login reached another node" >&2; exit 255; }; exec "$@"'

Finding = Literal["here", "elsewhere", "no trace"]


def node_handle(facts: Facts) -> dict[str, str]:
    """What `Machine.handle` keeps of the output of `ASK_NODE`."""
    node = facts.get("node", "")
    return {"node": node, "endpoint": facts.get("endpoint", "")} if re.fullmatch(r"\w[\w.-]*", node) else {}


class Nodes:
    """Starts processes on a sandbox's own node, and never on another."""

    def __init__(self, route: Route, reporter: Reporter) -> None:
        self.remote = Remote(route, reporter)
        self._route, self._reporter = route, reporter
        self._hop: list[str] = []
        """The `ssh` command that leads from the node that `remote` reached to the sandbox's."""

    async def spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        node = machine.handle.get("node")
        return await self._spawn(["sh", "-c", _ON_NODE, node, *argv] if node else argv)

    def terminal_command(self, argv: Sequence[str]) -> list[str]:
        if self._hop:
            argv = [self._hop[0], "-t", *self._hop[1:], in_any_shell(argv)]
        return self.remote.terminal_command(argv)

    async def reconnect(self, machine: Machine) -> None:
        self._hop = []
        if self.remote.route.node:
            try:
                await self.remote.reconnect()
            except TransientError:
                await self.remote.close()
                self.remote = Remote(self._route, self._reporter)
                raise
        else:
            await self.remote.reconnect()
        if (
            "node" not in machine.handle
            or (finding := await self._look(machine, self.remote.spawn)) == "here"
        ):
            return
        if await self._hop_there(machine) or await self._dial(machine) or await self._log_in_again(machine):
            return
        if finding == "elsewhere":
            raise TransientError(
                f"The sandbox runs on the node {machine.handle['node']}, and {self._route.address} led to "
                "another one. Try again, or check that the node is up."
            )
        # This machine shares no folder with the sandbox, so nothing that is done here can harm it.
        machine.handle |= node_handle(await ask(self.remote.spawn, ASK_NODE))

    async def _spawn(self, argv: Sequence[str]) -> Process:
        if not self._hop:
            return await self.remote.spawn(argv)
        hop = self._hop
        return await start_in_shell(lambda line: self.remote.spawn([*hop, line]), argv, hop[-1], 30)

    async def _look(self, machine: Machine, spawn: Spawn) -> Finding:
        node = machine.handle["node"]
        facts = await ask(spawn, _LOOK_FOR_SANDBOX, machine.id, node, machine.home or "")
        if facts.get("node") == node:
            return "here"
        # A machine may be renamed, or replaced as a container is. Its old name is then no more.
        if "agent" in facts or (
            facts.get("endpoint") == machine.handle["endpoint"]
            and _endpoint(machine)
            and (await ask(spawn, _RESOLVE, node)).get("code") == _NO_SUCH_NAME
        ):
            machine.handle |= node_handle(facts)
            return "here"
        return "elsewhere" if "files" in facts else "no trace"

    async def _is_there(self, machine: Machine, spawn: Spawn) -> bool:
        try:
            return await self._look(machine, spawn) == "here"
        except ProviderError as error:
            log.debug("One way to the node of sandbox %s failed: %s", machine.id, printable(str(error)))
            return False

    async def _hop_there(self, machine: Machine) -> bool:
        """A cluster's nodes usually let each other in, with no second code."""
        endpoint = _endpoint(machine)
        port = [f"-p{endpoint.port}"] if endpoint else []
        options = ["-oBatchMode=yes", "-oLogLevel=ERROR", f"-oConnectTimeout={CONNECT_SECONDS // 2}"]
        self._hop = ["ssh", *options, *port, "--", machine.handle["node"]]
        is_there = False
        try:
            is_there = await self._is_there(machine, self._spawn)
        finally:
            if not is_there:
                self._hop = []
        return is_there

    async def _dial(self, machine: Machine) -> bool:
        """Log in at the node's own address."""
        endpoint = _endpoint(machine)
        route = dataclasses.replace(self._route, node=endpoint)
        return endpoint is not None and await self._adopt(machine, Remote(route, self._reporter))

    async def _log_in_again(self, machine: Machine) -> bool:
        """Behind a load balancer, another login may get the node."""
        for _ in range(0 if self.remote.needed_typing else _MORE_LOGINS):
            if await self._adopt(machine, Remote(self._route, self._reporter)):
                return True
        return False

    async def _adopt(self, machine: Machine, remote: Remote) -> bool:
        try:
            if is_there := await self._is_there(machine, remote.spawn):
                self.remote, remote = remote, self.remote
            return is_there
        finally:
            await remote.close()


def _endpoint(machine: Machine) -> Address | None:
    """The address and port on which the node's sshd took the first connection."""
    found = re.fullmatch(r"([0-9a-fA-F.:]+) ([0-9]{1,5})", machine.handle["endpoint"])
    return Address(found[1], port=int(found[2])) if found else None
