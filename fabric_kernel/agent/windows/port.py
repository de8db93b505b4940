"""The agent's socket. Windows's Python has no Unix sockets, and every user can reach a port.

So a file that only this user can read holds the port and two secrets, by which each end knows the other.
"""

from __future__ import annotations

import hmac
import json
import os
import socket
from typing import Any

from fabric_kernel.agent.atomic import replace_text

_SECRET = 16
_ANSWER_SECONDS = 30


class AgentPort:
    def __init__(self, path: str) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0))
        self._password, self._answer = os.urandom(_SECRET), os.urandom(_SECRET)
        port = self.listener.getsockname()[1]
        replace_text(path, json.dumps([port, self._password.hex(), self._answer.hex()]))

    def admit(self, caller: socket.socket) -> dict[str, Any]:
        """The caller's request. It sends no more until that has been answered."""
        _expect(caller, self._password)
        caller.sendall(self._answer)
        with caller.makefile("rb") as lines:
            return json.loads(lines.readline())


def connect(path: str) -> socket.socket:
    with open(path) as file:
        port, password, answer = json.load(file)
    agent = socket.create_connection(("127.0.0.1", port), _ANSWER_SECONDS)
    try:
        agent.sendall(bytes.fromhex(password))
        _expect(agent, bytes.fromhex(answer))
    except OSError:
        agent.close()
        raise
    agent.settimeout(None)
    return agent


def _expect(other: socket.socket, secret: bytes) -> None:
    other.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not hmac.compare_digest(other.recv(_SECRET), secret):
        raise ConnectionRefusedError("another program is at the other end")
