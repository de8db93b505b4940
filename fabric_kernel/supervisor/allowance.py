"""How long cells may be kept waiting, so that `undo` also works when they follow one another at once."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

_SHARE_OF_TIME = 0.02
_MOST = 0.05


class Allowance:
    """It grows by a small share of the time that passes, up to about ten saves of a small state."""

    def __init__(self) -> None:
        self.refill()

    def refill(self) -> None:
        self._seconds, self._as_of = _MOST, time.monotonic()

    def remains(self) -> bool:
        now = time.monotonic()
        self._seconds, self._as_of = min(_MOST, self._seconds + _SHARE_OF_TIME * (now - self._as_of)), now
        return self._seconds > 0

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        """A long wait, which only a long cell is worth, leaves no long debt."""
        started = time.monotonic()
        try:
            yield
        finally:
            self._seconds = max(-_MOST / 2, self._seconds - (time.monotonic() - started))
