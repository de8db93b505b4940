"""The SSH config as it applies to one host."""

from __future__ import annotations

import getpass
from pathlib import Path
from typing import Any

from asyncssh.config import SSHClientConfig

from fabric_kernel.errors import ConfigError
from fabric_kernel.providers.ssh.address import Address
from fabric_kernel.providers.ssh.route import CONNECT_SECONDS, Route

# A ProxyCommand is for a shell, and asyncssh would split it into words.
_READ_AS_TEXT = ("BatchMode", "ControlPath", "ControlPersist", "ProxyCommand", "StrictHostKeyChecking")


class HostConfig(SSHClientConfig):
    """asyncssh's parser, taught the keywords that it skips."""

    _handlers = SSHClientConfig._handlers | {
        keyword.lower(): (keyword, SSHClientConfig._set_string) for keyword in _READ_AS_TEXT
    }
    _percent_expand = SSHClientConfig._percent_expand | {"UserKnownHostsFile"}
    _shell_expand = {"ProxyCommand"}

    def get(self, option: str, default: object = None) -> Any:
        return super().get(option, default)

    def paths(self, option: str, default: list[str]) -> list[Path]:
        return [Path(name).expanduser() for name in self.get(option, default)]

    @property
    def address(self) -> Address:
        """The real host, user and port behind an alias."""
        host = self.get("Hostname", self._orig_host)
        return Address(host, self.get("User") or self._local_user, self.get("Port", 22))

    @property
    def connect_seconds(self) -> int:
        return self.get("ConnectTimeout") or CONNECT_SECONDS

    def proxy(self, keyword: str) -> str | None:
        """The ProxyJump or ProxyCommand. Of the two, only the one that is set first applies."""
        first = next((name for name in self._options if name in ("ProxyJump", "ProxyCommand")), None)
        value = self.get(keyword) if first == keyword else None
        return value.lstrip("= ") if value else None


def read_config(route: Route) -> HostConfig:
    address = route.address
    files = [route.config_file] if route.config_file else []

    def load(final: bool) -> Any:
        known = (getpass.getuser(), address.user or (), address.host, address.port or ())
        return HostConfig.load(None, files, False, False, final, *known)

    try:
        config = load(final=False)
        return load(final=True) if config.has_match_final() else config
    except (OSError, ValueError) as error:
        raise unusable_config(route, error) from error


def unusable_config(route: Route, error: Exception) -> ConfigError:
    return ConfigError(
        f"Can't use the SSH config {route.config_file}: {error}. Correct it, or give another --ssh-config."
    )
