"""The five ZeroMQ sockets of a Jupyter kernel, and the signing of what crosses them."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fabric_kernel.common.wire.frames import ProtocolError
from fabric_kernel.common.wire.jupyter import DELIMITER
from fabric_kernel.sandbox.messages import Message

if TYPE_CHECKING:
    import zmq

_BATCH = 100
_REMEMBERED_SIGNATURES = 1 << 14
_MARK_EVERY = 256 << 10


class Request(NamedTuple):
    message: Message
    sender: Sequence[bytes]

    @property
    def client(self) -> str:
        """A page gets a new one when it is reloaded."""
        return str(self.message.header.get("session"))


class Sockets:
    def __init__(self, connection: dict[str, Any]) -> None:
        self.session = os.urandom(16).hex()
        self._connection = connection
        self.ports = {name: port for name, port in connection.items() if name.endswith("_port")}
        self._key = connection.get("key", "").encode()
        self._scheme = connection.get("signature_scheme", "hmac-sha256").removeprefix("hmac-")
        self._sockets: dict[str, zmq.Socket[bytes]] = {}
        self._on_request: Callable[[Request], None] = lambda request: None
        self._seen: dict[bytes, None] = {}
        self._due: set[str] = set()
        self._unmarked = 0
        self._unsent: deque[tuple[zmq.MessageTracker, int]] = deque()
        self._backlog = 0

    def open(self, on_request: Callable[[Request], None]) -> None:
        import zmq  # Here, where it overlaps with the sandbox's start.

        self._zmq, self._context = zmq, zmq.Context()
        self._on_request = on_request
        self._loop = asyncio.get_running_loop()
        for name in ("shell", "control", "stdin", "iopub"):
            socket = self._sockets[name] = self._bind(name, zmq.XPUB if name == "iopub" else zmq.ROUTER)
            self._loop.add_reader(socket.fileno(), self._receive, name)
            self._check_soon(name)
        heart = self._bind("hb", zmq.ROUTER)
        threading.Thread(target=_beat, args=(heart,), daemon=True).start()

    def send(self, message: Message, to: Sequence[bytes] | None = None) -> None:
        """Without `to`, publish. Every message bears this kernel's session, whichever process wrote it."""
        message.header["session"] = self.session
        parts = message.json_frames()
        frames: list[Any] = [*(to or [f"kernel.{message.kind}".encode(errors="replace")]), DELIMITER]
        frames += [self._sign(parts), *parts, *message.buffers]
        if message.socket == "iopub":
            self._mark(frames)
        self._sockets[message.socket].send_multipart(frames, copy=False)
        # Sending can swallow the edge that says that a message has arrived.
        self._check_soon(message.socket)

    @property
    def backlog(self) -> int:
        """About how many published bytes the slowest subscriber has yet to take."""
        while self._unsent and self._unsent[0][0].done:
            self._backlog -= self._unsent.popleft()[1]
        return self._backlog

    def close(self) -> None:
        """Returns once what was sent has left, or soon after."""
        for socket in self._sockets.values():
            self._loop.remove_reader(socket.fileno())
            socket.close(linger=200)
        self._context.term()

    def _bind(self, name: str, kind: int) -> zmq.Socket[bytes]:
        zmq, socket = self._zmq, self._context.socket(kind)
        socket.sndhwm = socket.rcvhwm = 0
        socket.setsockopt(zmq.XPUB_VERBOSE if kind == zmq.XPUB else zmq.ROUTER_HANDOVER, 1)
        if secret := self._connection.get("curve_secretkey"):
            socket.curve_secretkey, socket.curve_server = secret.encode(), True
        transport, address = self._connection.get("transport", "tcp"), self._connection["ip"]
        socket.bind(
            f"{transport}://{address}{':' if transport == 'tcp' else '-'}{self._connection[name + '_port']}"
        )
        return socket

    def _mark(self, frames: list[Any]) -> None:
        """Follow one frame in so many bytes: once it has left, so has all before it."""
        self._unmarked += 300 + sum(map(len, frames))
        if self._unmarked >= _MARK_EVERY:
            last = frames[-1] = self._zmq.Frame(frames[-1], copy=False, track=True)
            assert last.tracker
            self._unsent.append((last.tracker, self._unmarked))
            self._backlog, self._unmarked = self._backlog + self._unmarked, 0

    def _sign(self, parts: Sequence[bytes]) -> bytes:
        if not self._key:
            return b""
        signature = hmac.new(self._key, digestmod=self._scheme)
        for part in parts:
            signature.update(part)
        return signature.hexdigest().encode()

    def _check_soon(self, name: str) -> None:
        if name not in self._due:
            self._due.add(name)
            self._loop.call_soon(self._receive, name)

    def _receive(self, name: str) -> None:
        self._due.discard(name)
        socket = self._sockets[name]
        for _ in range(_BATCH):
            if not int(socket.getsockopt(self._zmq.EVENTS)) & 1:
                return
            frames = socket.recv_multipart()
            if name == "iopub":
                self._welcome(frames[0])
            elif request := self._verified(name, frames):
                self._on_request(request)
        self._check_soon(name)

    def _welcome(self, event: bytes) -> None:
        if event[:1] == b"\x01":
            topic = event[1:]
            welcome = Message.new("iopub", "iopub_welcome", {"subscription": topic.decode(errors="replace")})
            self.send(welcome, [topic] if topic else None)

    def _verified(self, name: str, frames: list[bytes]) -> Request | None:
        try:
            start = frames.index(DELIMITER) + 2
            signature, parts = frames[start - 1], frames[start:]
            if self._key and (
                signature in self._seen or not hmac.compare_digest(signature, self._sign(parts[:4]))
            ):
                return None
            request = Request(Message.from_parts([name.encode(), *parts]), frames[: start - 2])
        except (ValueError, IndexError, ProtocolError):
            return None
        self._seen[signature] = None
        if len(self._seen) > 2 * _REMEMBERED_SIGNATURES:
            self._seen = dict.fromkeys(list(self._seen)[-_REMEMBERED_SIGNATURES:])
        return request


def _beat(heart: zmq.Socket[bytes]) -> None:
    import zmq

    with contextlib.suppress(zmq.ZMQError):
        while True:
            with contextlib.suppress(InterruptedError):
                zmq.proxy(heart, heart)
    heart.close(linger=0)
