"""Keeps the test process, and on request its children, from reaching anything but this machine."""

import contextlib
import ipaddress
import os
import re
import socket
import sys
import tempfile
from pathlib import Path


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
    # The made-up internet has checked that its namespace leads nowhere else.
    if not (any(map(live, wanted)) or os.environ.get("MADE_UP_INTERNET")):
        sys.addaudithook(_audit)


@contextlib.contextmanager
def loopback_only(monkeypatch):
    """Extends the refusal to SDKs' native transports, and to children that inherit the environment.

    A child that runs Python with -I, -E or -S misses the audit hook, and has only the dead proxy.
    """
    with tempfile.TemporaryDirectory(prefix="loopback-") as folder, socket.socket() as closed:
        source = Path(__file__).read_text() + "\nsys.addaudithook(_audit)\n"
        Path(folder, "sitecustomize.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", folder, prepend=os.pathsep)

        # gRPC's C core and E2B's Rust client pass the audit hook by, but they heed a proxy.
        closed.bind(("127.0.0.1", 0))
        dead_end = f"http://127.0.0.1:{closed.getsockname()[1]}"
        proxies = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], dead_end)
        proxies |= dict.fromkeys(["no_proxy", "no_grpc_proxy"], "127.0.0.1,localhost")
        for name, value in proxies.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        yield
