"""A logged-in asyncssh connection, with the jump hosts and proxy commands that carry it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import socket
from typing import Any

import asyncssh

from fabric_kernel.errors import AuthError, ConfigError, FabricError, ProviderError, TransientError
from fabric_kernel.providers.contract import Process
from fabric_kernel.providers.ssh.address import Address
from fabric_kernel.providers.ssh.channel import FLOW_CONTROL, ChannelProcess
from fabric_kernel.providers.ssh.config import HostConfig, read_config, unusable_config
from fabric_kernel.providers.ssh.login import Login
from fabric_kernel.providers.ssh.proxies import ProxyCommand, Tunnel
from fabric_kernel.providers.ssh.route import KEEPALIVE_SECONDS, Route
from fabric_kernel.providers.ssh.shell import printable
from fabric_kernel.reporter import Reporter

_MOST_JUMPS = 8
_FAST_CIPHERS_FIRST = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com"


class Connection:
    _ssh: asyncssh.SSHClientConnection

    def __init__(self, route: Route, reporter: Reporter) -> None:
        self._route, self._reporter = route, reporter
        self._address = route.address
        self._logins: list[Login] = []
        self._parts = contextlib.AsyncExitStack()

    async def open(self) -> None:
        try:
            self._ssh = await self._reach(self._route)
        except BaseException:
            await self.close()
            raise

    @property
    def needed_typing(self) -> bool:
        """A password or code was typed for it, so it can't be replaced unattended."""
        return any(login.needed_typing for login in self._logins)

    @property
    def unanswered(self) -> bool:
        """The attempt to open it ended at a prompt."""
        return any(login.unanswered for login in self._logins)

    @property
    def is_open(self) -> bool:
        return not self._ssh.is_closed()

    async def execute(self, command: str) -> Process:
        try:
            process = await self._ssh.create_process(
                command, encoding=None, request_pty=False, **FLOW_CONTROL
            )
        except (OSError, asyncssh.Error) as error:
            if self.is_open:
                raise ProviderError(
                    f"{self._address} refused to run a command ({_reason(error)}). Ask its owner to allow it."
                ) from error
            raise TransientError(f"The connection to {self._address} closed. Check the network.") from error
        return ChannelProcess(process)

    async def close(self) -> None:
        await self._parts.aclose()

    async def _reach(
        self, route: Route, through: asyncssh.SSHClientConnection | None = None, depth: int = 0
    ) -> asyncssh.SSHClientConnection:
        if depth > _MOST_JUMPS:
            raise ConfigError(
                f"The ProxyJump for {route.address} leads back to itself. Correct it in {route.config_file}."
            )
        config = await asyncio.to_thread(read_config, route)
        if through is None and (jumps := config.proxy("ProxyJump")):
            for jump in jumps.split(","):
                hop = Route(Address.parse(jump), config_file=route.config_file)
                through = await self._reach(hop, through, depth + 1)
        if through:
            return await self._log_in(route, config, tunnel=Tunnel(through))
        command = config.proxy("ProxyCommand")
        if not command or os.name != "posix":
            return await self._log_in(route, config, proxy_command=command)
        proxy = await self._parts.enter_async_context(ProxyCommand.running(command))
        try:
            return await self._log_in(route, config, sock=proxy.socket)
        except TransientError as error:
            said = printable(await proxy.last_words()).rstrip(".") or "no answer"
            raise TransientError(
                f"Can't reach {route.address} through its ProxyCommand: {said}. "
                f"Check it in {route.config_file}."
            ) from error

    async def _log_in(self, route: Route, config: HostConfig, **way: Any) -> asyncssh.SSHClientConnection:
        login = await asyncio.to_thread(Login, route, config, self._reporter)
        self._logins.append(login)
        options = {"tunnel": None, "proxy_command": None, **_options(route, config, login), **way}
        try:
            async with asyncio.timeout(None) as login.deadline:
                login.allow(config.connect_seconds)
                ssh = await asyncssh.connect(route.address.host, route.address.port or (), **options)
        except (OSError, UnicodeError, asyncssh.Error) as error:
            raise _explain(error, config.address, login) from error
        except ValueError as error:
            raise unusable_config(route, error) from error
        finally:
            login.finish()
        self._parts.push_async_callback(_drop, ssh)
        return ssh


async def _drop(ssh: asyncssh.SSHClientConnection) -> None:
    ssh.close()
    await ssh.wait_closed()


def _options(route: Route, config: HostConfig, login: Login) -> dict[str, Any]:
    """What Fabric decides. asyncssh reads the rest from the config."""
    keys, has_own_choice = login.host_keys, bool(config.get("HostKeyAlgorithms"))
    # Told what is trusted, asyncssh offers only those kinds of key. Otherwise it asks `login`.
    trusted = (keys.trusted, keys.authorities) if has_own_choice else ([], [])
    return {
        "config": [route.config_file] if route.config_file else None,
        "username": route.address.user or (),
        "client_factory": lambda: login,
        "known_hosts": (*trusted, keys.revoked),
        "server_host_key_algs": () if has_own_choice else keys.algorithms,
        "x509_trusted_certs": None,
        # `login` supplies the keys and keeps the time.
        "client_keys": None,
        "client_certs": [],
        "agent_identities": None,
        "connect_timeout": 0,
        "login_timeout": 0,
        "agent_forwarding": False,
        "x11_forwarding": False,
        "encryption_algs": () if config.get("Ciphers") else _FAST_CIPHERS_FIRST,
        "compression_algs": ["none"],
        "keepalive_interval": config.get("ServerAliveInterval", KEEPALIVE_SECONDS),
    }


def _explain(error: Exception, address: Address, login: Login) -> FabricError:
    host = dataclasses.replace(address, user=None)
    reason = _reason(error)
    if login.unanswered:
        return AuthError(f"{host} stopped waiting for your answer. Run a cell to be asked again.")
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return login.host_key_error or AuthError(
            f"Can't trust the host key of {host}: {reason}. Ask its owner for the current one."
        )
    if isinstance(error, asyncssh.PermissionDenied) or "authentication failures" in reason:
        return login.refusal()
    if isinstance(error, asyncssh.KeyExchangeFailed):
        return ProviderError(f"Can't agree on encryption with {host}: {reason}. Check the SSH config.")
    if isinstance(error, asyncssh.ChannelOpenError) and error.code != asyncssh.OPEN_CONNECT_FAILED:
        return ProviderError(f"The jump host won't forward to {host}: {reason}. Ask its owner to allow it.")
    return TransientError(
        f"Can't reach {host}: {reason}. Check the address, the network, and that sshd runs."
    )


def _reason(error: Exception) -> str:
    if isinstance(error, asyncssh.Error):
        return printable(error.reason)
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, socket.gaierror | UnicodeError):
        return "no host has that name"
    number = error.errno if isinstance(error, OSError) else None
    return os.strerror(number) if number else printable(str(error))
