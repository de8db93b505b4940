"""Turns reports of progress into lines with bytes, rate and time left."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from fabric_kernel.reporter import format_bytes, format_duration

_RATE_OVER, _RATE_AFTER, _SAMPLE_EVERY = 10.0, 0.5, 0.25
_ABANDONED_AFTER = 5.0


class Reading(NamedTuple):
    text: str
    share: float | None = None


class Gauge:
    """One piece of work, measured in bytes."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.done, self.heard = 0.0, clock()
        self._clock = clock
        self._samples: deque[tuple[float, float]] = deque()

    def update(self, done: float) -> None:
        now, samples = self._clock(), self._samples
        if done < self.done:
            samples.clear()
        self.done, self.heard = done, now
        if not samples or now - samples[-1][0] >= _SAMPLE_EVERY:
            samples.append((now, done))
        while len(samples) > 2 and now - samples[1][0] > _RATE_OVER:
            samples.popleft()

    @property
    def rate(self) -> float | None:
        """Bytes a second, of late. None until there has been time to tell."""
        samples = self._samples
        # A link's buffers take the first megabytes at once, so the first sample is left out when it can be.
        began, done_then = samples[len(samples) > 3] if samples else (self.heard, 0)
        elapsed = self.heard - began
        return (self.done - done_then) / elapsed if elapsed >= _RATE_AFTER else None

    def read(self, text: str, total: float | None) -> Reading:
        parts = [format_bytes(self.done) + (f" of {format_bytes(total)}" if total else "")]
        if rate := self.rate:
            parts.append(f"{format_bytes(rate)}/s")
            if total:
                parts.append(f"{format_duration((total - self.done) / rate)} left")
        return Reading(f"{text}: {', '.join(parts)}", self.done / total if total else None)


class Gauges:
    """What is going on. Files, packages and variables move at once, and each has a line of its own."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._latest = ""
        self._running: dict[object, tuple[str, float | None, Gauge]] = {}

    def update(self, text: str, done: float | None = None, total: float | None = None) -> None:
        self._latest = text
        key = total or text  # The text of one piece of work may change, as with the variable being loaded.
        if done is not None and total and done >= total:
            self._running.pop(key, None)  # A full bar that stays looks like a hang.
        elif done is not None:
            gauge = self._running[key][2] if key in self._running else Gauge(self._clock)
            gauge.update(done)
            self._running[key] = text, total, gauge

    def read(self) -> list[Reading]:
        now = self._clock()
        self._running = {
            key: (text, total, gauge)
            for key, (text, total, gauge) in self._running.items()
            if text == self._latest or (total and now - gauge.heard < _ABANDONED_AFTER)
        }
        readings = [gauge.read(text, total) for text, total, gauge in self._running.values()]
        is_measured = any(text == self._latest for text, _, _ in self._running.values())
        return readings if is_measured else [*readings, Reading(self._latest)]
