"""One SSH host: connects when needed, and starts processes there."""

from __future__ import annotations

import asyncio
import importlib
import os
import re
import shutil
import warnings
import weakref
from collections.abc import Sequence
from typing import Protocol

from fabric_kernel.config.log import log
from fabric_kernel.errors import AuthError, ProviderError, TransientError
from fabric_kernel.providers.contract import Process
from fabric_kernel.providers.ssh.config import HostConfig, in_terminal
from fabric_kernel.providers.ssh.prompts import Prompts
from fabric_kernel.providers.ssh.route import Route
from fabric_kernel.providers.ssh.shell import in_any_shell, start_in_shell
from fabric_kernel.providers.ssh.system import ControlSocket, SeparateLogins
from fabric_kernel.reporter import Reporter

HAS_CONTROL_SOCKETS = os.name == "posix"
START_SECONDS = 60
"""How long a login shell may take to start a command."""
_PROBE_SECONDS = 10
_UNREACHABLE = re.compile(r"connect to host|resolve hostname|banner exchange")

# Sandboxes that start together take turns to log in, so that the user types one code for all of them.
_turns: weakref.WeakValueDictionary[tuple[object, Route], asyncio.Lock] = weakref.WeakValueDictionary()
_needs_no_typing: set[Route] = set()


class Connection(Protocol):
    @property
    def is_open(self) -> bool: ...

    async def execute(self, command: str) -> Process: ...

    async def close(self) -> None: ...


class Remote:
    """With `has_shell` false the host takes only commands of its own, through `execute`."""

    def __init__(self, route: Route, reporter: Reporter, *, has_shell: bool = True) -> None:
        self.route = route
        self.needed_typing = False
        """A password or a code may be needed to replace the present connection."""
        self._reporter = reporter
        self._has_shell = has_shell
        self._connection: Connection | None = None
        self._is_borrowed = False
        self._connecting = asyncio.Lock()
        self._prompt_lapsed = False

    async def connect(self, *, may_borrow: bool = True) -> Connection:
        """Log in, unless that is done. Makes one attempt, and asks only if somebody is there."""
        async with self._connecting:
            if not (self._connection and self._connection.is_open):
                await self.close()
                self._connection = await self._open(may_borrow)
            return self._connection

    async def reconnect(self) -> None:
        """Replace a connection that may be stalled. One that cost a password is kept if it still answers."""
        if self._prompt_lapsed:
            # The link gave up waiting. An `AuthError` keeps it from prompting again until the user is back.
            self._prompt_lapsed = False
            raise AuthError(f"Nobody answered the prompt of {self.route.address}. Run a cell to be asked.")
        connection = self._connection
        if connection and self.needed_typing and connection.is_open:
            if await self._answers(connection):
                return
            await self.close()
            await self.connect(may_borrow=False)
        else:
            await self.close()
            await self.connect()

    async def execute(self, command: str) -> Process:
        """Send `command` as it is."""
        return await (await self.connect()).execute(command)

    async def spawn(self, argv: Sequence[str]) -> Process:
        """Start `argv` exactly, whatever the login shell is and prints."""
        connection = await self.connect()
        try:
            return await self._start(connection, argv, START_SECONDS)
        except TransientError as error:
            if not (self._is_borrowed and "refused by peer" in str(error)):
                raise
        # The shared login has as many sessions as sshd allows.
        await self.close()
        return await self._start(await self.connect(may_borrow=False), argv, START_SECONDS)

    def terminal_command(self, argv: Sequence[str]) -> list[str]:
        """The command on this computer that runs `argv` there in the user's terminal."""
        if self.needed_typing and isinstance(self._connection, ControlSocket):
            return [*self._connection.command("-t"), in_any_shell(argv)]
        return in_terminal(self.route, argv)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()

    async def _start(self, connection: Connection, argv: Sequence[str], seconds: float) -> Process:
        return await start_in_shell(connection.execute, argv, str(self.route.address), seconds)

    async def _answers(self, connection: Connection) -> bool:
        try:
            await (await self._start(connection, ["true"], _PROBE_SECONDS)).close()
        except ProviderError as error:
            log.debug("An open login to %s is of no use: %s", self.route.address, error)
            return False
        return True

    async def _open(self, may_borrow: bool) -> Connection:
        prompts = Prompts(self.route, self._reporter)
        self._prompt_lapsed = self._is_borrowed = False
        try:
            connection = await self._open_with_ssh(prompts, may_borrow) or await self._open_builtin(prompts)
        except asyncio.CancelledError:
            self._prompt_lapsed = prompts.unanswered
            raise
        self.needed_typing = prompts.needed_typing or self._is_borrowed
        return connection

    async def _open_with_ssh(self, prompts: Prompts, may_borrow: bool) -> Connection | None:
        if not shutil.which("ssh"):
            return None
        if not HAS_CONTROL_SOCKETS:
            return await self._separate_logins()
        config = await HostConfig.read(self.route)
        async with _turns.setdefault((asyncio.get_running_loop(), self.route), asyncio.Lock()):
            if may_borrow and (connection := await self._borrow(config)):
                self._is_borrowed = True
                return connection
            if self.route not in _needs_no_typing:
                connection = await ControlSocket.log_in(config, prompts)
                if not prompts.needed_typing:
                    _needs_no_typing.add(self.route)
                return connection
        return await ControlSocket.log_in(config, prompts)

    async def _borrow(self, config: HostConfig) -> Connection | None:
        """A login that the user or another sandbox holds open, if it answers."""
        for find in (ControlSocket.of_user, ControlSocket.of_another_sandbox):
            if connection := find(config):
                works = False
                try:
                    works = connection.is_open and (not self._has_shell or await self._answers(connection))
                finally:
                    if not works:
                        await connection.close()
                if works:
                    return connection
        return None

    async def _separate_logins(self) -> Connection | None:
        """None where asyncssh does better: it can ask for a password, and needs only one login."""
        if not self._has_shell:
            return None
        try:
            config = await HostConfig.read(self.route)
            connection = await SeparateLogins.to(config)
            await (await self._start(connection, ["true"], config.connect_seconds + _PROBE_SECONDS)).close()
        except NotImplementedError:  # The asynchronous API may be on Windows's selector loop.
            return None
        except TransientError as error:
            if _UNREACHABLE.search(str(error)):
                raise
            return None
        return connection

    async def _open_builtin(self, prompts: Prompts) -> Connection:
        # asyncssh's import is slow, and warns of ciphers that cryptography is retiring.
        warnings.filterwarnings("ignore", module=r"asyncssh\.")
        await asyncio.to_thread(importlib.import_module, "fabric_kernel.providers.ssh.builtin")
        from fabric_kernel.providers.ssh.builtin import BuiltinConnection

        return await BuiltinConnection.log_in(self.route, prompts)
