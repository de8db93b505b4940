"""The disposable process behind each connection: it hands its stdin and stdout to the daemon.

The daemon then reads and writes them itself, which saves every message a hop.
"""

from __future__ import annotations

import json
import os
import socket
import sys
from typing import Any

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.layout import Layout
from fabric_kernel.common.wire.greeting import Start, greeting


def main(request: dict[str, Any]) -> None:
    try:
        daemon = _reach_daemon(Layout.from_request(request), request["start"])
    except AgentError as error:
        os.write(1, greeting(request, error=str(error), kind=error.kind))
    except OSError as error:
        os.write(1, greeting(request, error=f"Fabric's agent could not start: {error}.", kind="sandbox"))
    else:
        request.pop("code", None)
        if sys.platform == "win32":
            from fabric_kernel.agent.windows.daemon import carry

            return carry(daemon, request)
        socket.send_fds(daemon, [json.dumps(request).encode()], [0, 1])
        daemon.recv(1)


def _reach_daemon(layout: Layout, start: Start) -> socket.socket:
    try:
        layout.check_sockets_are_ours()
        return _dial(layout.agent_socket)
    except (FileNotFoundError, ConnectionRefusedError):
        if start == "never":
            raise AgentError("Its processes have ended.", "gone") from None
    if sys.platform == "win32":
        from fabric_kernel.agent.windows.daemon import start_daemon
    else:
        from fabric_kernel.agent.daemon import start_daemon
    start_daemon(layout, start)
    return _reach_daemon(layout, "never")


def _dial(address: str) -> socket.socket:
    if sys.platform == "win32":
        from fabric_kernel.agent.windows.port import connect

        return connect(address)
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.connect(address)
        return daemon.dup()
