"""Jupyter messages as they cross the link. Content stays bytes: output is passed on unread."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from fabric_kernel.common.wire import frames
from fabric_kernel.common.wire.channel import decode_json
from fabric_kernel.common.wire.frames import ProtocolError
from fabric_kernel.common.wire.jupyter import PROTOCOL

_SOCKETS = {name.encode(): name for name in ("shell", "iopub", "stdin", "control")}


def encode(value: Any) -> bytes:
    return json.dumps(value).encode()


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def new_header(kind: str, session: str = "fabric") -> dict[str, Any]:
    return {
        "msg_id": os.urandom(16).hex(),
        "msg_type": kind,
        "username": "",
        "session": session,
        "date": now(),
        "version": PROTOCOL,
    }


class Message(NamedTuple):
    socket: str
    header: dict[str, Any]
    parent: dict[str, Any]
    metadata: bytes = b"{}"
    content: bytes = b"{}"
    """A memoryview where it is large: use `read`."""
    buffers: tuple[bytes, ...] = ()

    @classmethod
    def new(cls, socket: str, kind: str, content: Any, parent: dict[str, Any] | None = None) -> Message:
        return cls(socket, new_header(kind), parent or {}, content=encode(content))

    @classmethod
    def from_parts(cls, parts: list[bytes]) -> Message:
        """From the socket's name, the four JSON frames and the buffers. Raises `ProtocolError`."""
        if len(parts) < 5 or type(parts[0]) is not bytes or parts[0] not in _SOCKETS:
            raise ProtocolError("a message that is not Jupyter's")
        header, parent = _decode_object(parts[1]), _decode_object(parts[2])
        if not all(isinstance(key, str) for key in (header.get("msg_type"), parent.get("msg_id", ""))):
            raise ProtocolError("a message with a bad header")
        return cls(_SOCKETS[parts[0]], header, parent, parts[3], parts[4], tuple(parts[5:]))

    @property
    def kind(self) -> str:
        return self.header["msg_type"]

    @property
    def id(self) -> str:
        return str(self.header.get("msg_id"))

    @property
    def parent_id(self) -> str:
        return self.parent.get("msg_id", "")

    def read(self) -> dict[str, Any]:
        """The content, or {} if it is not a JSON object."""
        try:
            return _decode_object(self.content)
        except ProtocolError:
            return {}

    def json_frames(self) -> list[bytes]:
        return [encode(self.header), encode(self.parent), self.metadata, self.content]

    def pack(self) -> bytes:
        return frames.pack([self.socket.encode(), *self.json_frames(), *self.buffers])


Listener = Callable[[Message], None]


def execute_request(code: str, **content: Any) -> Message:
    """For code that no frontend sent. `content` overrides the request's defaults."""
    usual = {"silent": False, "store_history": False, "allow_stdin": False, "stop_on_error": False}
    return Message.new("shell", "execute_request", {"code": code, "user_expressions": {}, **usual, **content})


def _decode_object(data: bytes) -> dict[str, Any]:
    value = decode_json(bytes(data))
    if not isinstance(value, dict):
        raise ProtocolError("a message part that is not an object")
    return value
