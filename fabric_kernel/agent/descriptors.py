"""Pipes that the event loop can wait on. `readable` and `writable` take one over, and return its stand-in."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

__all__ = ["Admit", "close", "last_output", "read", "readable", "writable", "write"]

Admit = Callable[[socket.socket], tuple[dict[str, Any], int, int]]
"""Gives a caller's request, and the descriptors that the agent reads and writes for it."""

if sys.platform == "win32":
    from fabric_kernel.agent.windows.descriptors import close, last_output, read, readable, writable, write
else:
    from os import close, read, write

    def readable(pipe: int) -> int:
        os.set_blocking(pipe, False)
        return pipe

    writable = readable

    def last_output(descriptor: int) -> Iterator[bytes]:
        """What a process that has ended left in the pipe. Its children may go on writing for ever."""
        with contextlib.suppress(OSError):  # Nothing is left, or it is a terminal that has ended.
            for _ in range(64):
                if not (data := read(descriptor, 1 << 16)):
                    return
                yield data
