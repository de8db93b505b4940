"""The SSH config as OpenSSH itself reads it, and the `ssh` options that Fabric lays over it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from pathlib import Path

from fabric_kernel.errors import ConfigError, TransientError
from fabric_kernel.providers.processes import LocalProcess, run_to_end
from fabric_kernel.providers.ssh import known_hosts
from fabric_kernel.providers.ssh.address import Address
from fabric_kernel.providers.ssh.route import CONNECT_SECONDS, KEEPALIVE_SECONDS, LOGIN_SECONDS, Route
from fabric_kernel.providers.ssh.shell import in_any_shell, printable

# Whatever the config says, code on the host gets no way back to this computer.
_NO_FORWARDING = {
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "ClearAllForwardings": "yes",
    "Tunnel": "no",
    "PermitLocalCommand": "no",
}
# An older `ssh` refuses these keywords, so each is given only if `ssh -G` lists it.
_PLAIN_COMMAND = {"RemoteCommand": "none", "ForkAfterAuthentication": "no", "StdinNull": "no"}


def ssh_command(route: Route, *flags: str, **options: object) -> list[str]:
    """`ssh` with the user's config, up to and including the host's name."""
    address = route.address
    options = _NO_FORWARDING | ({"IdentitiesOnly": "yes"} if route.identity else {}) | options
    port = route.node.port if route.node and "HostName" in options else address.port
    values = {"-F": route.config_file, "-i": route.identity, "-l": address.user, "-p": port}
    given = [f"{flag}{value}" for flag, value in values.items() if value]
    return [
        "ssh",
        *flags,
        *(f"-o{key}={value}" for key, value in options.items()),
        *given,
        "--",
        address.host,
    ]


def in_terminal(route: Route, argv: Sequence[str]) -> list[str]:
    """The command on this computer that runs `argv` on the host, in the user's terminal."""
    return [*ssh_command(route, "-t", RemoteCommand="none"), in_any_shell(argv)]


class HostConfig:
    """What `ssh -G` prints for one host. Keywords are in lower case."""

    def __init__(self, route: Route, printed: str) -> None:
        self.route = route
        self._values: dict[str, list[str]] = {}
        for keyword, _, value in (line.partition(" ") for line in printed.splitlines()):
            self._values.setdefault(keyword, []).append(value)

    @classmethod
    async def read(cls, route: Route) -> HostConfig:
        try:
            async with asyncio.timeout(LOGIN_SECONDS):
                code, stdout, stderr = await run_to_end(
                    await LocalProcess.start(ssh_command(route, "-G", "-T"))
                )
        except TimeoutError:
            raise TransientError(
                "`ssh` did not finish reading its config. Check each `Match exec`."
            ) from None
        if code:
            raise ConfigError(
                f"`ssh` can't use its config: {printable(stderr, 300).rstrip('.')}. "
                "Correct it, or give another --ssh-config."
            )
        return cls(route, stdout.decode(errors="replace"))

    def all(self, keyword: str) -> list[str]:
        return [value for value in self._values.get(keyword, ()) if value != "none"]

    def get(self, keyword: str) -> str:
        return next(iter(self.all(keyword)), "")

    @property
    def address(self) -> Address:
        """The real host, user and port behind an alias."""
        return Address(self.get("hostname"), self.get("user"), int(self.get("port")))

    @property
    def is_proxied(self) -> bool:
        return bool(self.get("proxyjump") or self.get("proxycommand"))

    @property
    def connect_seconds(self) -> int:
        """A jump host or a proxy command may have a login of its own to get through first."""
        usual = LOGIN_SECONDS if self.is_proxied else CONNECT_SECONDS
        return int(self.get("connecttimeout") or 0) or usual

    @property
    def names_who_asks(self) -> bool:
        """Whether `ssh` puts the host's name before a host's prompt. It does from 8.5, as this keyword."""
        return "pubkeyacceptedalgorithms" in self._values

    @property
    def key_name(self) -> str:
        """The host's name in known_hosts."""
        return self.get("hostkeyalias") or known_hosts.name_of(self.address.host, self.address.port)

    @property
    def has_known_key(self) -> bool:
        files = f"{self.get('userknownhostsfile')} {self.get('globalknownhostsfile')}".split()
        return any(any(known_hosts.entries(Path(name).expanduser(), self.key_name)) for name in files)

    def overrides(self) -> dict[str, object]:
        """The options for a connection that carries Fabric's link."""
        options: dict[str, object] = {k: v for k, v in _PLAIN_COMMAND.items() if k.lower() in self._values}
        options["ServerAliveInterval"] = int(self.get("serveraliveinterval") or 0) or KEEPALIVE_SECONDS
        options["Compression"] = "no"  # The link compresses what is worth it.
        # Of the ciphers that the config allows, processors run AES-GCM fastest.
        options["Ciphers"] = ",".join(sorted(self.get("ciphers").split(","), key=lambda c: "gcm" not in c))
        if self.get("stricthostkeychecking") in ("false", "no", "off"):
            options["StrictHostKeyChecking"] = "accept-new"  # A key that has changed is always refused.
        if node := self.route.node:
            options |= {"HostName": node.host, "HostKeyAlias": self.key_name, "StrictHostKeyChecking": "yes"}
        return options
