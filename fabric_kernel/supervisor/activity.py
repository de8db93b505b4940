"""When the user last used the notebook, which decides when its sandbox is idle."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fabric_kernel.events import Event
from fabric_kernel.sandbox.clock import Clock


class Activity:
    def __init__(self, clock: Clock) -> None:
        self.on_use: Event[[]] = Event()
        """Emitted as a cell, a widget or a forwarded port begins to use the sandbox."""
        self._clock, self._last, self._uses = clock, clock.now(), 0

    @property
    def last(self) -> float:
        """The Unix time of the last use."""
        return self._last

    @property
    def in_cell(self) -> bool:
        return self._uses > 0

    def touch(self) -> None:
        self._last = self._clock.now()
        self.on_use.emit()

    @contextlib.contextmanager
    def cell(self) -> Iterator[None]:
        self._uses += 1
        self.touch()
        try:
            yield
        finally:
            self._uses -= 1
            self._last = self._clock.now()
