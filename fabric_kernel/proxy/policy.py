"""Where a sandbox's requests may go, and which of them get a secret."""

from __future__ import annotations

import ipaddress
import re
import socket
from collections.abc import Sequence
from typing import NamedTuple

from fabric_kernel.config.hosts import Address, HostPattern, parse_address, split_port
from fabric_kernel.config.target import Target
from fabric_kernel.proxy.placeholders import Credential

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Refusal(Exception):
    """An error that the proxy itself answers with. The message is for the user, and holds no secret."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Endpoint(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, authority: str, default_port: int) -> Endpoint:
        host, port = split_port(authority)
        is_name = re.fullmatch(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}", host) and len(host) < 254
        if (
            not (is_name or (parse_address(host) and "%" not in host))
            or not 0 < (port or default_port) < 65536
        ):
            raise Refusal(400, "The request names no valid host and port")
        return cls(host, port or default_port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Policy:
    def __init__(self, target: Target, credentials: Sequence[Credential]) -> None:
        self.credentials = credentials
        self._listed = [HostPattern.parse(each) for each in target.allowed_hosts or ()]
        self._patterns = [*self._listed, *(host for each in credentials for host in each.hosts)]
        self._is_limited = target.is_limited
        self._carries_listed = bool(target.proxy) or target.list_needs_proxy
        self._carries_all = bool(target.proxy) and not self._listed

    @property
    def bypass(self) -> list[str]:
        """The names that mean the sandbox itself. One that the user named means this computer instead."""
        return [name for name in LOOPBACK_NAMES if all(each.host != name for each in self._patterns)]

    def carries(self, endpoint: Endpoint) -> bool:
        """Whether the host makes this connection. If not, the sandbox does. Raises if neither may."""
        if self._carries_all or self.has_secret(endpoint):
            return True
        if self._carries_listed and any(each.matches(*endpoint) for each in self._listed):
            return True
        if self._carries_listed or (self._is_limited and not self._listed):
            raise Refusal(
                403, f"{endpoint.host} is not allowed. To allow it, add {_as_listed(endpoint)} to --network"
            )
        return False

    def has_secret(self, endpoint: Endpoint) -> bool:
        return any(host.matches(*endpoint) for each in self.credentials for host in each.hosts)

    def secrets_for(self, endpoint: Endpoint, *, is_encrypted: bool) -> list[Credential]:
        """A value crosses a network unencrypted only to a port that the user spelled out."""

        def allows(host: HostPattern) -> bool:
            is_safe = is_encrypted or host.port not in (None, 443) or endpoint.host in LOOPBACK_NAMES
            return is_safe and host.matches(*endpoint)

        return [each for each in self.credentials if any(map(allows, each.hosts))]

    def check_address(self, endpoint: Endpoint, address: str) -> None:
        """`address` is what `endpoint` resolved to, and what the proxy is about to connect to."""
        if any(each.names(*endpoint) for each in self._patterns):
            return
        if not is_public(ipaddress.ip_address(address)):
            raise Refusal(
                403,
                f"{endpoint.host} leads to the computer that runs Fabric, or to a private network. "
                f"To allow it, add {endpoint} to --network",
            )


def is_public(address: Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        inner = address.ipv4_mapped or address.sixtofour
        if inner or address in _NAT64 or int(address) < 1 << 32:
            return is_public(inner or ipaddress.IPv4Address(address.packed[-4:]))
        if address.is_site_local:
            return False
    return address.is_global and not address.is_multicast and not _is_this_computer(address)


def _is_this_computer(address: Address) -> bool:
    """A computer with a public address of its own may serve more there than its firewall lets in."""
    with socket.socket(
        socket.AF_INET if address.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM
    ) as probe:
        try:
            probe.connect((str(address), 9))  # Only chooses a route: nothing is sent.
        except OSError:
            return False
        return ipaddress.ip_address(probe.getsockname()[0]) == address


def _as_listed(endpoint: Endpoint) -> str:
    return endpoint.host if endpoint.port in (80, 443) else str(endpoint)
