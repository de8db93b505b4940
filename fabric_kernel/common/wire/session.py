"""Channels over a byte stream that may drop. It does no I/O: a connection feeds it and takes from it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from fabric_kernel.common.chunks.route import Route
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.wire import frames
from fabric_kernel.common.wire.channel import FRAME_COST, Channel
from fabric_kernel.common.wire.frames import HEADER, FrameReader, ProtocolError

AnyChannel = TypeVar("AnyChannel", bound=Channel)

_CLOCK_TICK = max(1e-4, time.get_clock_info("monotonic").resolution)
_ACK_EVERY = 1 << 20
_MAX_UNACKNOWLEDGED = 48 << 20


class _Sent(NamedTuple):
    kind: int
    channel: int
    number: int
    payload: bytes | memoryview
    message: bytes | None
    sent_at: float


class Session:
    """Frames are numbered and kept until acknowledged, so a new connection loses and doubles nothing.

    Channels take turns frame by frame: a short message overtakes a long transfer.
    """

    def __init__(
        self,
        on_open: Callable[[Channel, str], None] | None = None,
        on_cancel: Callable[[Channel], None] | None = None,
        translate: Callable[[AgentError], Exception] = lambda error: error,
    ) -> None:
        """Without `on_open`, as on the host, the other end may not open channels."""
        self.translate = translate
        self.wake: Callable[[], None] = lambda: None
        self.received = 0
        self.connected = False
        self.route = Route(local=True)
        self._on_open, self._on_cancel = on_open, on_cancel
        self._channels: dict[int, Channel] = {}
        self._last_channel = 0
        self._ready: dict[int, Channel] = {}
        self._control: deque[tuple[int, int, bytes]] = deque()
        self._sent = 0
        self._unacknowledged: deque[_Sent] = deque()
        self._unacknowledged_size = 0
        self._resend: deque[_Sent] = deque()
        self._reader = FrameReader()
        self._read_since_ack = 0
        # On a slow uplink the host's pings wait behind its data, and only receipts show that the agent lives.
        self._ack_every = frames.MAX_PAYLOAD if on_open else _ACK_EVERY
        self._signal: int | None = None
        self._failure: BaseException | None = None

    def open(self, method: str, kind: type[AnyChannel]) -> AnyChannel:
        self._last_channel += 1
        channel = self._channels[self._last_channel] = kind(self, self._last_channel)
        if self._failure:
            channel.end(self._failure)
        else:
            self.send_control(frames.OPEN, channel.number, method.encode())
        return channel

    def fail(self, error: BaseException) -> None:
        """End every channel, present and future."""
        self._failure = self._failure or error
        for channel in list(self._channels.values()):
            channel.end(error)

    def resume(self, peer_received: int) -> None:
        """Start on a new connection, whose other end has this many of our frames."""
        if peer_received < self._sent - len(self._unacknowledged):
            raise ProtocolError("a request for frames that it had acknowledged")
        self._acknowledge(peer_received)
        self._resend = deque(self._unacknowledged)
        self._reader = FrameReader()

    def ping(self) -> None:
        self._signal = frames.PING
        self.wake()

    def feed(self, data: bytes) -> None:
        for kind, number, sequence, acknowledged, payload in self._reader.feed(data):
            self._acknowledge(acknowledged)
            if kind < frames.ACK:
                if sequence != self.received + 1:
                    raise ProtocolError(f"frame {sequence} where {self.received + 1} was due")
                self.received = sequence
                self._dispatch(kind, number, payload)
            self._read_since_ack += len(payload) + FRAME_COST
            if kind == frames.PING or self._read_since_ack > self._ack_every:
                self._signal = self._signal or frames.ACK
                self.wake()

    def take(self, limit: int) -> bytes:
        """The next bytes to write, about `limit` at most; b"" if there is nothing to say."""
        pieces: list[bytes | memoryview] = []
        size = 0
        while size < limit and (frame := self._resend.popleft() if self._resend else self._next_frame()):
            header = HEADER.pack(frame.kind, frame.channel, frame.number, self.received, len(frame.payload))
            pieces += (header, frame.payload)
            size += HEADER.size + len(frame.payload)
        if self._signal:
            pieces.append(HEADER.pack(self._signal, 0, 0, self.received, 0))
            self._signal = None
        if pieces:
            self._read_since_ack = 0
        return b"".join(pieces)

    def send_control(self, kind: int, channel: int, payload: bytes = b"") -> None:
        self._control.append((kind, channel, payload))
        self.wake()

    def schedule(self, channel: Channel) -> None:
        if channel.sendable:
            self._ready[channel.number] = channel
            self.wake()

    def forget(self, channel: Channel) -> None:
        self._channels.pop(channel.number, None)
        self._ready.pop(channel.number, None)

    def unacknowledged_messages(self, channel: int) -> list[bytes]:
        return [sent.message for sent in self._unacknowledged if sent.channel == channel and sent.message]

    def _next_frame(self) -> _Sent | None:
        payload: bytes | memoryview
        if self._unacknowledged_size > _MAX_UNACKNOWLEDGED:
            return None
        if self._control:
            (kind, number, payload), message = self._control.popleft(), None
        elif self._ready:
            number = next(iter(self._ready))
            channel = self._ready.pop(number)
            kind, payload, message = channel.next_fragment()
            if channel.sendable:
                self._ready[number] = channel
        else:
            return None
        self._sent += 1
        frame = _Sent(kind, number, self._sent, payload, message, time.monotonic())
        self._unacknowledged.append(frame)
        self._unacknowledged_size += len(payload) + FRAME_COST
        return frame

    def _acknowledge(self, count: int) -> None:
        if count > self._sent:
            raise ProtocolError("a receipt for frames that were never sent")
        if self._unacknowledged_size > _MAX_UNACKNOWLEDGED:
            self.wake()
        size, began = 0, 0.0
        while self._unacknowledged and self._unacknowledged[0].number <= count:
            frame = self._unacknowledged.popleft()
            self._unacknowledged_size -= len(frame.payload) + FRAME_COST
            if size or len(frame.payload) >= frames.MAX_PAYLOAD // 2:
                size, began = size + len(frame.payload), began or frame.sent_at
        if size:
            rate = size / max(time.monotonic() - began, _CLOCK_TICK)
            self.route.proven_rate = max(self.route.proven_rate, rate)

    def _dispatch(self, kind: int, number: int, payload: bytes) -> None:
        if kind in (frames.OPEN, frames.CANCEL) and self._on_open is None:
            raise ProtocolError("a request, which only the host may send")
        if kind == frames.OPEN and self._on_open:
            opened = self._channels[number] = Channel(self, number)
            self._on_open(opened, payload.decode(errors="replace"))
        elif (channel := self._channels.get(number)) is None:
            return  # It ended at this end while the frame was under way.
        elif kind == frames.CREDIT:
            channel.add_credit(int.from_bytes(payload[:4], "big"))
        elif kind == frames.CANCEL and self._on_cancel:
            channel.end(AgentError("The request was cancelled."))
            self._on_cancel(channel)
        else:
            channel.accept(kind, payload)
