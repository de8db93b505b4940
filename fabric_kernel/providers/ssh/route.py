"""What the user said about reaching a host, before the SSH config is read."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from fabric_kernel.errors import UsageError
from fabric_kernel.providers.ssh.address import Address

CONNECT_SECONDS = 8
"""How long a host has to answer, unless the config sets a ConnectTimeout."""
KEEPALIVE_SECONDS = 15


@dataclass(frozen=True)
class Route:
    address: Address
    identity: Path | None = None
    """The only key to offer."""
    config_file: Path | None = None
    shares_key_with: Address | None = None
    """A host whose known keys are good for this one too."""

    @classmethod
    def checked(cls, address: str, identity: str | None, ssh_config: str | None) -> Route:
        """Raises `UsageError` for a bad address or a file that can't be read."""
        usual = Path("~/.ssh/config").expanduser()
        config_file = _readable(ssh_config, "--ssh-config") or (usual if usual.is_file() else None)
        return cls(Address.parse(address), _readable(identity, "--identity"), config_file)


def _readable(name: str | None, flag: str) -> Path | None:
    if name is None:
        return None
    path = os.path.abspath(os.path.expanduser(name))
    if not os.path.exists(path):
        raise UsageError(f"The file {path} does not exist. Correct {flag}, or leave it out.")
    if os.path.isdir(path) or not os.access(path, os.R_OK):
        raise UsageError(f"{path} is not a file that you can read. Correct {flag}, or leave it out.")
    return Path(path)
