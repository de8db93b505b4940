"""One conversation on the link: whole messages both ways, with flow control of its own."""

from __future__ import annotations

import asyncio
import io
import json
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from fabric_kernel.common.chunks.route import Route
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.wire import frames
from fabric_kernel.common.wire.frames import ProtocolError

WINDOW = 8 << 20
# Every frame costs this much more than its payload, so that empty ones can't pile up for free.
FRAME_COST = 64
_SEND_BUFFER = 1 << 20


def decode_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ProtocolError("a message that is not JSON") from error


class Carrier(Protocol):
    """What a channel needs of the session that carries it."""

    connected: bool
    route: Route
    translate: Callable[[AgentError], Exception]

    def send_control(self, kind: int, channel: int, payload: bytes = b"") -> None: ...
    def schedule(self, channel: Channel) -> None: ...
    def forget(self, channel: Channel) -> None: ...
    def unacknowledged_messages(self, channel: int, /) -> list[bytes]: ...


class Channel:
    """The host opens a channel; the agent's handler ends it with a result or an error.

    On the host, use it as a context manager: leaving early cancels the handler.
    """

    def __init__(self, session: Carrier, number: int) -> None:
        self.number = number
        self._session = session
        self._outbox: deque[tuple[int, bytes]] = deque()
        self._offset = 0
        self._backlog = 0
        self._credit = WINDOW
        self._inbox: deque[bytes] = deque()
        self._parts = io.BytesIO()  # A list and its join would touch twice the memory.
        self._owed = 0
        self._listener: Callable[[bytes], None] | None = None
        self._peer_finished = False
        self._ended = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._changed = asyncio.Event()

    def send_nowait(self, data: bytes) -> None:
        if len(data) > frames.MAX_MESSAGE:
            limit = frames.MAX_MESSAGE >> 20
            raise self._session.translate(AgentError(f"One message may hold at most {limit} MiB."))
        self._queue(frames.MESSAGE, data)

    async def send(self, data: bytes) -> None:
        """Queue a message, then wait while the other end is behind. Raises the handler's error."""
        self.send_nowait(data)
        await self.drain()

    async def send_json(self, value: Any) -> None:
        await self.send(json.dumps(value).encode())

    @property
    def congested(self) -> bool:
        return self._backlog > _SEND_BUFFER

    @property
    def connected(self) -> bool:
        return self._session.connected

    @property
    def route(self) -> Route:
        return self._session.route

    async def drain(self) -> None:
        await self._until(lambda: not self.congested)
        if self._error:
            raise self._error

    async def room_or_news(self) -> bool:
        """Wait while the other end is behind. True if `receive` has something to give or to raise."""
        await self._until(lambda: not self.congested or bool(self._inbox))
        return bool(self._inbox) or self._ended

    def finish(self) -> None:
        """Send no more: the other end's `receive` returns None after what is queued."""
        self._queue(frames.FINISH, b"")

    async def receive(self) -> bytes | None:
        """The next message, or None once the other end has finished. Raises the handler's error."""
        await self._until(lambda: bool(self._inbox) or self._peer_finished)
        if self._inbox:
            message = self._inbox.popleft()
            self._grant()
            return message
        if self._error:
            raise self._error
        return None

    async def receive_json(self) -> Any:
        message = await self.receive()
        return None if message is None else self._decode(message)

    def __aiter__(self) -> Channel:
        return self

    async def __anext__(self) -> bytes:
        message = await self.receive()
        if message is None:
            raise StopAsyncIteration
        return message

    def listen(self, listener: Callable[[bytes], None]) -> None:
        """Get each message as it is read, without a turn of the event loop."""
        self._listener = listener
        while self._inbox:
            listener(self._inbox.popleft())
        self._grant()

    async def result(self) -> Any:
        """What the handler returned. It comes from the sandbox: check it before use."""
        await self._until(lambda: False)
        if self._error:
            raise self._error
        return self._value

    def close(self) -> None:
        if not self._ended:
            self._session.send_control(frames.CANCEL, self.number)
            self.end(self._session.translate(AgentError("The request was cancelled.")))

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def undelivered(self) -> list[bytes]:
        """Messages that the other end has not acknowledged, oldest first."""
        queued = [data for kind, data in self._outbox if kind == frames.MESSAGE]
        return self._session.unacknowledged_messages(self.number) + queued

    # The rest is the session's side.

    def respond(self, outcome: dict[str, Any]) -> None:
        self._queue(frames.RESULT, json.dumps(outcome).encode())

    def end(self, error: BaseException | None) -> None:
        if not self._ended:
            self._ended, self._error = True, error
            self._session.forget(self)
            self._changed.set()

    @property
    def sendable(self) -> bool:
        return bool(self._outbox) and self._credit > 0 and not self._ended

    def next_fragment(self) -> tuple[int, memoryview, bytes | None]:
        """A frame's kind and payload, and the whole message if this frame completes one."""
        kind, data = self._outbox[0]
        payload = memoryview(data)[self._offset : self._offset + frames.MAX_PAYLOAD]
        self._offset += len(payload)
        self._backlog -= len(payload)
        self._credit -= len(payload) + FRAME_COST
        self._changed.set()
        if self._offset < len(data):
            return frames.PART, payload, None
        self._outbox.popleft()
        self._offset = 0
        if kind == frames.RESULT:
            self.end(None)
        return kind, payload, data if kind == frames.MESSAGE else None

    def add_credit(self, amount: int) -> None:
        self._credit = min(self._credit + amount, WINDOW)
        self._session.schedule(self)

    def accept(self, kind: int, payload: bytes) -> None:
        if self._owed >= WINDOW:
            raise ProtocolError("more data than it was allowed to")
        self._owed += len(payload) + FRAME_COST
        size = self._parts.tell() + len(payload)
        if size > frames.MAX_MESSAGE or (kind == frames.PART and len(payload) < frames.MAX_PAYLOAD):
            raise ProtocolError("an oversized or badly cut message")
        if kind == frames.PART or self._parts.tell():
            self._parts.write(payload)
        if kind != frames.PART:
            message = self._parts.getvalue() or payload
            self._parts = io.BytesIO()
            self._deliver(kind, message)
        self._grant()

    def _deliver(self, kind: int, message: bytes) -> None:
        if kind == frames.MESSAGE and self._listener:
            self._listener(message)
            return
        if kind == frames.MESSAGE:
            self._inbox.append(message)
        elif kind == frames.FINISH:
            self._peer_finished = True
        else:
            outcome = decode_json(message)
            if not isinstance(outcome, dict):
                raise ProtocolError("a result that is not an object")
            self._value = outcome.get("value")
            error = AgentError(str(outcome.get("error")), str(outcome.get("kind")))
            self.end(self._session.translate(error) if "error" in outcome else None)
        self._changed.set()

    def _grant(self) -> None:
        if self._owed >= WINDOW // 8 and not self._inbox and not self._ended:
            self._session.send_control(frames.CREDIT, self.number, self._owed.to_bytes(4, "big"))
            self._owed = 0

    def _queue(self, kind: int, data: bytes) -> None:
        if not self._ended:
            self._outbox.append((kind, data))
            self._backlog += len(data)
            self._session.schedule(self)

    def _decode(self, message: bytes) -> Any:
        try:
            return decode_json(message)
        except ProtocolError as error:
            raise self._session.translate(AgentError(f"The sandbox sent {error}.")) from error

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self._ended or condition()):
            self._changed.clear()
            await self._changed.wait()
