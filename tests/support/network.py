"""Keeps the test process from reaching anything but this machine."""

import ipaddress
import os
import re
import sys


def _is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "", "localhost")


def _audit(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if not _is_loopback(host):
        raise ConnectionRefusedError(f"tests may only connect to loopback, not to {host}")


def live(provider):
    return os.environ.get(f"FABRIC_{provider.upper()}_TEST") == "1"


def refuse_outside_connections():
    wanted = [match[1] for name in os.environ if (match := re.fullmatch(r"FABRIC_(\w+)_TEST", name))]
    if not any(map(live, wanted)):
        sys.addaudithook(_audit)
