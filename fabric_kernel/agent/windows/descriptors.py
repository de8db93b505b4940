"""Windows can wait only on sockets, so a socket stands in for each pipe, and a thread joins the two."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator

_PIECE = 1 << 18
_LATE_SECONDS = 0.25
_sockets: dict[int, socket.socket] = {}


def adopt(end: socket.socket) -> int:
    end.setblocking(False)
    _sockets[end.fileno()] = end
    return end.fileno()


def readable(pipe: int) -> int:
    return _joined(pipe, lambda end: copy(lambda size: os.read(pipe, size), end.send))


def writable(pipe: int) -> int:
    return _joined(pipe, lambda end: copy(end.recv, lambda data: os.write(pipe, data)))


def read(descriptor: int, size: int) -> bytes:
    try:
        return _sockets[descriptor].recv(size)
    except ConnectionError:  # The other end's process was killed.
        return b""


def write(descriptor: int, data: bytes | memoryview) -> int:
    return _sockets[descriptor].send(data)


def close(descriptor: int) -> None:
    _sockets.pop(descriptor).close()


def last_output(descriptor: int) -> Iterator[bytes]:
    end = _sockets[descriptor]
    end.settimeout(_LATE_SECONDS)  # The thread may still hold some of it.
    try:
        with contextlib.suppress(OSError):
            for _ in range(16):
                if not (data := end.recv(_PIECE)):
                    return
                yield data
    finally:
        end.setblocking(False)


def copy(take: Callable[[int], bytes], give: Callable[[memoryview], int]) -> None:
    """Until either side ends."""
    with contextlib.suppress(OSError):
        while data := memoryview(take(_PIECE)):
            while data:
                data = data[give(data) :]


def _joined(pipe: int, carry: Callable[[socket.socket], None]) -> int:
    ours, theirs = socket.socketpair()

    def run() -> None:
        with theirs:
            carry(theirs)
            os.close(pipe)

    threading.Thread(target=run, daemon=True).start()
    return adopt(ours)
