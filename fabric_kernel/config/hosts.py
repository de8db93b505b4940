"""The hosts that `--network LIST` and `--secret` name."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def parse_address(host: str) -> Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def split_port(text: str) -> tuple[str, int | None]:
    """The host in lower case, without brackets or a final dot, and the port if there is one."""
    match = re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", text)
    host = (match[1] if match else text).strip("[]").lower().removesuffix(".")
    return str(parse_address(host) or host), int(match[2]) if match else None


def loopback_ports(values: Iterable[str]) -> set[tuple[str, int]]:
    """The loopback addresses and ports of the URLs in these values of variables."""
    url = r"(\w+)://(?:[^/@\s]*@)?(localhost|127(?:\.[0-9]{1,3}){3}|\[::1\])(?::([0-9]{1,5}))?(?![\w.:-])"
    found = {
        (host.strip("[]"), int(port or {"http": 80, "https": 443}.get(scheme, 0)))
        for value in values
        for scheme, host, port in re.findall(url, value.lower())
    }
    return {(host, port) for host, port in found if 0 < port < 65536}


class HostPattern(NamedTuple):
    host: str
    """A name, `*.` and a name, an address, or a range of addresses."""
    port: int | None
    """None stands for every port."""

    @classmethod
    def parse(cls, text: str) -> HostPattern:
        return cls(*split_port(text))

    def matches(self, host: str, port: int) -> bool:
        if self.port not in (None, port):
            return False
        if self.host.startswith("*."):
            return host.endswith(self.host[1:]) and parse_address(host) is None
        return host == self.host or self._has_in_range(host)

    def names(self, host: str, port: int) -> bool:
        """Whether it means this very host, and does not merely cover it as `*.com` or `0.0.0.0/0` would."""
        is_narrow = "/" not in self.host or int(self.host.rpartition("/")[2]) >= 8
        return self.matches(host, port) and "*" not in self.host and is_narrow

    def _has_in_range(self, host: str) -> bool:
        try:
            return "/" in self.host and ipaddress.ip_address(host) in ipaddress.ip_network(
                self.host, strict=False
            )
        except ValueError:
            return False
