"""A connection through asyncssh, for a computer whose own `ssh` is missing or can't ask for a password."""

from __future__ import annotations

import asyncio
import os
import shlex
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import asyncssh

from fabric_kernel.errors import AuthError, ConfigError, FabricError, ProviderError, TransientError
from fabric_kernel.providers.contract import Process
from fabric_kernel.providers.processes import READ_SIZE
from fabric_kernel.providers.ssh import known_hosts
from fabric_kernel.providers.ssh.prompts import Prompts
from fabric_kernel.providers.ssh.route import (
    CONNECT_SECONDS,
    KEEPALIVE_SECONDS,
    LOGIN_SECONDS,
    Route,
    user_config,
)
from fabric_kernel.providers.ssh.shell import CONNECTION_LOST, printable

# The default window of 2 MB holds downloads over a 50 ms link to 20 MB/s.
_FLOW_CONTROL: dict[str, Any] = {"window": 16 << 20, "max_pktsize": 128 << 10}

# By their keys' files, and only in memory. With them, reconnecting needs nobody.
_passphrases: dict[str, str] = {}


class BuiltinConnection:
    def __init__(self, route: Route, ssh: asyncssh.SSHClientConnection) -> None:
        self._address, self._ssh = route.address, ssh

    @classmethod
    async def log_in(cls, route: Route, prompts: Prompts) -> BuiltinConnection:
        client, ssh = _Client(route, prompts), None
        try:
            async with asyncio.timeout(CONNECT_SECONDS) as prompts.deadline:
                ssh = await client.connect()
        except (OSError, UnicodeError, asyncssh.Error) as error:
            raise client.explain(error) from error
        except (asyncssh.KeyImportError, asyncssh.KeyEncryptionError) as error:
            raise AuthError(
                f"Can't use your SSH key: {error}. Check --identity and its passphrase."
            ) from error
        except ValueError as error:
            raise ConfigError(
                f"Can't use the SSH config: {error}. Correct it, or install OpenSSH's `ssh`."
            ) from error
        finally:
            prompts.finish(logged_in=ssh is not None)
        _passphrases.update(client.passphrases)
        return cls(route, ssh)

    @property
    def is_open(self) -> bool:
        return not self._ssh.is_closed()

    async def execute(self, command: str) -> Process:
        try:
            process = await self._ssh.create_process(
                command, encoding=None, request_pty=False, **_FLOW_CONTROL
            )
        except (OSError, asyncssh.Error) as error:
            if self.is_open:
                raise ProviderError(
                    f"{self._address} refused to run a command ({_reason(error)}). Ask its owner to allow it."
                ) from error
            raise TransientError(f"The connection to {self._address} closed. Check the network.") from error
        return ChannelProcess(process)

    async def close(self) -> None:
        self._ssh.close()
        await self._ssh.wait_closed()


class _Client(asyncssh.SSHClient):
    """One attempt to log in. asyncssh reads the config, the keys and known_hosts itself."""

    def __init__(self, route: Route, prompts: Prompts) -> None:
        self.passphrases: dict[str, str] = {}
        self._route, self._prompts = route, prompts
        self._tried_methods: set[str] = set()
        self._unlisted_key: AuthError | None = None

    async def connect(self) -> asyncssh.SSHClientConnection:
        route = self._route
        config = route.config_file or user_config()
        options: dict[str, Any] = {
            "config": [config] if config.is_file() else None,
            "username": route.address.user or (),
            "client_factory": lambda: self,
            "passphrase": self._passphrase,
            "login_timeout": 0,
            "agent_forwarding": False,
            "x11_forwarding": False,
            "compression_algs": ["none"],
            "keepalive_interval": KEEPALIVE_SECONDS,
        }
        if route.identity:
            options |= {"client_keys": [route.identity], "agent_path": None}
        if route.shares_key_with:
            options["host_key_alias"] = route.shares_key_with.host
        return await asyncssh.connect(route.address.host, route.address.port or (), **options)

    def explain(self, error: Exception) -> FabricError:
        who = self._route.address
        if self._prompts.unanswered:
            return self._prompts.lapsed()
        if isinstance(error, asyncssh.HostKeyNotVerifiable):
            return self._unlisted_key or AuthError(
                f"Can't trust the host key of {who}: {_reason(error)}. Ask its owner for the current one."
            )
        if isinstance(error, asyncssh.PermissionDenied) or "authentication failures" in _reason(error):
            if self._prompts.needed_typing:
                return AuthError(f"{who} refused the password or code. Run the cell again to retype it.")
            unasked = ", and nobody is there to type a password or code" if self._tried_methods else ""
            return AuthError(
                f"{who} took none of your keys{unasked}. Check the user name, or name a key with --identity."
            )
        return TransientError(
            f"Can't reach {who}: {_reason(error)}. Check the address, the network, and that sshd runs."
        )

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        """Called only for a key that is not on record."""
        name = known_hosts.name_of(host, port)
        line = " ".join([name, *key.export_public_key().decode().split()[:2]])
        self._unlisted_key = AuthError(
            f"The host key of {name} is unknown or has changed: {key.get_fingerprint()}. "
            f"If its owner confirms that fingerprint, add this line to known_hosts: {shlex.quote(line)}"
        )
        return False

    def begin_auth(self, username: str) -> None:
        self._prompts.allow(LOGIN_SECONDS)

    def auth_banner_received(self, msg: str, lang: str) -> None:
        self._prompts.host_said(msg)

    async def password_auth_requested(self) -> str | None:
        return await self._ask_for_host("Password:") if self._may_try("password") else None

    def kbdint_auth_requested(self) -> str | None:
        return "" if self._may_try("keyboard-interactive") else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str]:
        self._prompts.host_said(f"{name}\n{instructions}\n")
        return [await self._ask_for_host(prompt) for prompt, _ in prompts]

    def _may_try(self, method: str) -> bool:
        is_first = method not in self._tried_methods
        self._tried_methods.add(method)
        return is_first and self._prompts.can_ask

    async def _ask_for_host(self, prompt: str) -> str:
        # The name in front keeps a host's prompt from passing for one of Fabric's.
        return await self._prompts.ask(f"({self._route.address}) {printable(prompt, 600)} ")

    async def _passphrase(self, file: str | Path) -> str | None:
        if (passphrase := _passphrases.get(str(file))) is None and self._prompts.can_ask:
            passphrase = await self._prompts.ask(f"Enter passphrase for key '{file}': ")
            self.passphrases[str(file)] = passphrase
        return passphrase


def _reason(error: Exception) -> str:
    if isinstance(error, asyncssh.Error):
        return printable(error.reason)
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, socket.gaierror | UnicodeError):
        return "no host has that name"
    number = error.errno if isinstance(error, OSError) else None
    return os.strerror(number) if number else printable(str(error))


class ChannelProcess(Process):
    def __init__(self, process: asyncssh.SSHClientProcess[bytes]) -> None:
        self._process = process
        # With a write always waiting, the window is refilled the moment that the host opens it.
        process.channel.set_write_buffer_limits(high=READ_SIZE, low=READ_SIZE // 2)

    async def read(self) -> bytes:
        return await _read(self._process.stdout)

    async def read_stderr(self) -> bytes:
        return await _read(self._process.stderr)

    async def write(self, data: bytes) -> None:
        try:
            self._process.stdin.write(data)
            await self._process.stdin.drain()
        except (OSError, asyncssh.Error) as error:
            raise TransientError("The SSH connection closed.") from error

    async def wait(self) -> int:
        await self._process.channel.wait_closed()
        code = self._process.returncode
        return CONNECTION_LOST if code is None else code

    async def close(self) -> None:
        # Waits for nothing: the host may be out of reach.
        self._process.channel.abort()


async def _read(stream: asyncssh.SSHReader[bytes]) -> bytes:
    try:
        return await stream.read(READ_SIZE)
    except (OSError, asyncssh.Error):
        return b""
