"""Pipes that the event loop can wait on. `readable` and `writable` take one over, and return its stand-in."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

__all__ = ["close", "last_output", "read", "readable", "writable", "write"]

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
