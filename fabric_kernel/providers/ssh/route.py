"""What the user said about reaching a host, before the SSH config is read."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from fabric_kernel.errors import UsageError
from fabric_kernel.providers.ssh.address import Address

CONNECT_SECONDS = 8
"""How long a host has to answer, unless the config sets a ConnectTimeout."""
LOGIN_SECONDS = 60
"""How long a login may take once the host has answered, apart from the time that the user takes."""
LINK_SECONDS = 600
"""How long a login may take once the host has sent a link to open in a browser."""
KEEPALIVE_SECONDS = 15


@dataclass(frozen=True)
class Route:
    address: Address
    identity: Path | None = None
    """The only key to offer."""
    config_file: Path | None = None
    """Read in place of the user's and the system's SSH config."""
    shares_key_with: Address | None = None
    """A host whose known keys are good for this one too."""
    node: Address | None = None
    """Which of the machines behind the host's name to dial. It must hold that name's host key."""

    @classmethod
    def checked(cls, address: str, identity: str | None, ssh_config: str | None) -> Route:
        """Raises `UsageError` for a bad address or a file that can't be read."""
        config_file = _readable(ssh_config, "--ssh-config") or _config_in_moved_home()
        return cls(Address.parse(address), _readable(identity, "--identity"), config_file)


def user_config() -> Path:
    return Path("~/.ssh/config").expanduser()


def _config_in_moved_home() -> Path | None:
    """OpenSSH looks in the account's home folder, and would miss a config under a changed `$HOME`."""
    if sys.platform == "win32" or not user_config().is_file():
        return None
    import pwd

    with contextlib.suppress(KeyError, OSError):  # The account or its home folder does not exist.
        if Path.home().samefile(pwd.getpwuid(os.getuid()).pw_dir):
            return None
    return user_config()


def _readable(name: str | None, flag: str) -> Path | None:
    if name is None:
        return None
    path = os.path.abspath(os.path.expanduser(name))
    if not os.path.exists(path):
        raise UsageError(f"The file {path} does not exist. Correct {flag}, or leave it out.")
    if os.path.isdir(path) or not os.access(path, os.R_OK):
        raise UsageError(f"{path} is not a file that you can read. Correct {flag}, or leave it out.")
    return Path(path)
