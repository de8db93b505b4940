"""Slows a cell that prints faster than anything can read.

ipykernel gathers 0.2 s of text in one message. In a flood that is hundreds of megabytes, which fill the
sandbox's memory and stand in front of the answer to an interrupt.
"""

from __future__ import annotations

import time
from typing import Any

_PER_SECOND = 20e6
_BURST_SECONDS = 0.2
# Shorter writes can't come fast enough to matter, and they are nearly all.
_SHORT = 128


def pace(stream: Any, shell: Any) -> None:
    write, paid_until = stream.write, 0.0

    def start_afresh() -> None:
        """The host has read all of a cell's output before it sends the next."""
        nonlocal paid_until
        paid_until = 0.0

    def paced(text: str) -> Any:
        nonlocal paid_until
        if type(text) is str and len(text) > _SHORT:
            now = time.monotonic()
            # One long write passes at once: only what follows it waits, and not for long.
            if (ahead := paid_until - now - _BURST_SECONDS) > 0.005:
                time.sleep(min(ahead, 1.0))
            paid_until = min(max(paid_until, now), now + 1.0) + len(text) / _PER_SECOND
        return write(text)

    stream.write = paced
    shell.events.register("pre_execute", start_afresh)
