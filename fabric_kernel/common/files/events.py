"""What inotify and fanotify have in common: their bits, and the way that their queue is read."""

from __future__ import annotations

import os
from collections.abc import Iterator

MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 2, 4, 8, 0x40, 0x80, 0x100, 0x200
OVERFLOW, IS_FOLDER = 0x4000, 0x40000000
NAMING = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
CHANGES = MODIFY | _ATTRIB | _CLOSE_WRITE | NAMING
UNREADABLE = (FileNotFoundError, NotADirectoryError, PermissionError)


def queued(descriptor: int) -> Iterator[bytes | None]:
    """Batches of whole events, until none wait. A last None means that some were left unread."""
    # The kernel's queue is bounded, but a busy writer could refill it for ever.
    for _ in range(64):
        try:
            data = os.read(descriptor, 1 << 16)
        except BlockingIOError:
            return
        yield data
    yield None
