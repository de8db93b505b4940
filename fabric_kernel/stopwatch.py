"""How long a command spent on files, on packages and on variables. These overlap."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from typing import Literal

Part = Literal["files", "packages", "variables"]
PARTS: tuple[Part, ...] = ("files", "packages", "variables")


class _Stopwatch:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self.running: Counter[Part] = Counter()
        self.began: dict[Part, float] = {}


_current: ContextVar[_Stopwatch | None] = ContextVar("stopwatch", default=None)


@contextlib.contextmanager
def started() -> Iterator[None]:
    """Surrounds a command."""
    token = _current.set(_Stopwatch())
    try:
        yield
    finally:
        _current.reset(token)


@contextlib.asynccontextmanager
async def timing(part: Part) -> AsyncIterator[None]:
    """Decorates the work on a part. Time in which several tasks work on it counts once."""
    watch = _current.get() or _Stopwatch()
    if not watch.running[part]:
        watch.began[part] = time.monotonic()
    watch.running[part] += 1
    try:
        yield
    finally:
        watch.running[part] -= 1
        if not watch.running[part]:
            watch.seconds[part] += time.monotonic() - watch.began[part]


def seconds_by_part() -> dict[Part, float]:
    return {part: round(seconds, 3) for part, seconds in (_current.get() or _Stopwatch()).seconds.items()}
