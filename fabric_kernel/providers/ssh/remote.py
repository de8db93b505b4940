"""One SSH host: connects when needed, and starts processes there."""

from __future__ import annotations

import asyncio
import importlib
import re
import shutil
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fabric_kernel.errors import AuthError, ProviderError, TransientError
from fabric_kernel.providers.contract import Process
from fabric_kernel.providers.ssh.route import Route
from fabric_kernel.providers.ssh.shell import start_in_shell
from fabric_kernel.providers.ssh.system import SystemSsh
from fabric_kernel.reporter import Reporter

if TYPE_CHECKING:
    from fabric_kernel.providers.ssh.connection import Connection

START_SECONDS = 60
"""How long a login shell may take to start a command."""
_PROBE_SECONDS = 3
_UNREACHABLE = re.compile(r"connect to host|resolve hostname|banner exchange")


def _import_client() -> None:
    # asyncssh's import warns of ciphers that cryptography is retiring.
    warnings.filterwarnings("ignore", module=r"asyncssh\.")
    importlib.import_module("fabric_kernel.providers.ssh.connection")


class Remote:
    """With `has_shell` false the host takes only commands of its own, through `execute`."""

    def __init__(self, route: Route, reporter: Reporter, *, has_shell: bool = True) -> None:
        self.route = route
        self._reporter = reporter
        self._has_shell = has_shell
        self._connection: Connection | None = None
        self._system: SystemSsh | None = None
        self._connecting = asyncio.Lock()
        self._prompt_lapsed = False

    async def connect(self) -> Connection | SystemSsh:
        """Log in, unless that is done. Makes one attempt, and asks only if somebody is there."""
        async with self._connecting:
            if self._system:
                return self._system
            if self._connection and self._connection.is_open:
                return self._connection
            await self.close()
            await asyncio.to_thread(_import_client)
            self._system = await self._try_system_ssh()
            return self._system or await self._open_connection()

    async def reconnect(self) -> None:
        """Replace a connection that may be stalled. One that cost a password is kept if it still answers."""
        if self._prompt_lapsed:
            # The link gave up waiting. This stops it from prompting an empty chair over and over.
            self._prompt_lapsed = False
            raise AuthError(f"Nobody answered the prompt of {self.route.address}. Run a cell to be asked.")
        connection = self._connection
        if not (connection and connection.needed_typing and await self._answers(connection)):
            await self.close()
        await self.connect()

    async def execute(self, command: str) -> Process:
        """Send `command` as it is."""
        return await (await self.connect()).execute(command)

    async def spawn(self, argv: Sequence[str]) -> Process:
        """Start `argv` exactly, whatever the login shell is and prints."""
        return await self._start(await self.connect(), argv, START_SECONDS)

    async def close(self) -> None:
        connection, self._connection, self._system = self._connection, None, None
        if connection:
            await connection.close()

    async def _start(self, client: Connection | SystemSsh, argv: Sequence[str], seconds: float) -> Process:
        return await start_in_shell(client.execute, argv, str(self.route.address), seconds)

    async def _answers(self, connection: Connection) -> bool:
        try:
            await (await self._start(connection, ["true"], _PROBE_SECONDS)).close()
        except ProviderError:
            return False
        return True

    async def _open_connection(self) -> Connection:
        from fabric_kernel.providers.ssh.connection import Connection

        connection = Connection(self.route, self._reporter)
        self._prompt_lapsed = False
        try:
            await connection.open()
        except asyncio.CancelledError:
            self._prompt_lapsed = connection.unanswered
            raise
        self._connection = connection
        return connection

    async def _try_system_ssh(self) -> SystemSsh | None:
        from fabric_kernel.providers.ssh.config import read_config

        config = await asyncio.to_thread(read_config, self.route)
        if not (self._has_shell and config.get("ControlPath") and shutil.which("ssh")):
            return None
        persists = config.get("ControlPersist", "no") != "no"
        system = SystemSsh(self.route, config.connect_seconds, may_be_master=persists)
        try:
            await (await self._start(system, ["true"], config.connect_seconds + _PROBE_SECONDS)).close()
        except TransientError as error:
            if _UNREACHABLE.search(str(error)):
                raise
            # Its master is stalled, or it can't log in alone. Our client can ask, or say what is wrong.
            return None
        return system
