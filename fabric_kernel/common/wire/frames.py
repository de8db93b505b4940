"""Frames on a byte stream, and the packing of several byte strings into one message."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

# Numbered frames are kept until acknowledged, and sent again after a dropped connection.
OPEN, PART, MESSAGE, RESULT, FINISH, CREDIT, CANCEL = range(1, 8)
# These only describe the present connection.
ACK, PING = 8, 9

HEADER = struct.Struct("!BIQQI")
MAX_PAYLOAD = 256 << 10
MAX_MESSAGE = 256 << 20


class ProtocolError(Exception):
    """The other end sent something that no agent or host would send."""


class Frame(NamedTuple):
    kind: int
    channel: int
    number: int
    acknowledged: int
    payload: bytes


class FrameReader:
    def __init__(self) -> None:
        self._pending = b""

    def feed(self, data: bytes) -> Iterator[Frame]:
        """The frames that `data` completes. A bad header is refused before its payload is awaited."""
        if self._pending:
            data = self._pending + data
        start = 0
        try:
            while len(data) - start >= HEADER.size:
                kind, channel, number, acknowledged, length = HEADER.unpack_from(data, start)
                if not OPEN <= kind <= PING:
                    raise ProtocolError(f"a frame of unknown kind {kind}")
                if length > MAX_PAYLOAD:
                    raise ProtocolError(f"a frame of {length} bytes, over the limit of {MAX_PAYLOAD}")
                end = start + HEADER.size + length
                if end > len(data):
                    break
                start = end
                yield Frame(kind, channel, number, acknowledged, data[end - length : end])
        finally:
            self._pending = data[start:]


def pack(parts: Sequence[bytes]) -> bytes:
    return b"".join([struct.pack(f"!{len(parts) + 1}I", len(parts), *map(len, parts)), *parts])


def unpack(message: bytes, view_over: int = MAX_MESSAGE) -> list[Any]:
    """A part of more than `view_over` bytes is a memoryview, which spares copying it."""
    count = int.from_bytes(message[:4], "big")
    start = 4 * (count + 1)
    if start > len(message):
        raise ProtocolError("a message with a cut-off list of parts")
    parts = []
    for length in struct.unpack_from(f"!{count}I", message, 4):
        parts.append((memoryview(message) if length > view_over else message)[start : start + length])
        start += length
    if start != len(message):
        raise ProtocolError("a message whose parts don't add up")
    return parts
