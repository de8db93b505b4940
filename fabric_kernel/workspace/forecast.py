"""Shows a sync's progress, and says beforehand if it will take minutes."""

from __future__ import annotations

from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.gauges import Gauge
from fabric_kernel.reporter import Reporter, format_bytes, format_duration
from fabric_kernel.workspace import limits

_LONG = 90.0
# Until the link has been measured: bytes a second on a home connection, and files a second on any.
_HOME_RATE, _FILE_RATE = 5e6, 3000
_MEASURED_AFTER = 3.0


class Forecast:
    def __init__(self, reporter: Reporter, new: dict[str, Stamp], total: int) -> None:
        """`new` are the paths that the machine has no version of. `total` counts the edited ones too."""
        self._reporter, self._new, self._total = reporter, new, total
        self._files, self._size = limits.totals(new)
        self._gauge = Gauge()
        self._began = self._gauge.heard
        self._tell_if_long(max(self._size / _HOME_RATE, self._files / _FILE_RATE), _HOME_RATE)

    def advance(self, done: int) -> None:
        self._reporter.progress("Sending files", done, self._total)
        self._gauge.update(done)
        if self._new and self._gauge.heard - self._began > _MEASURED_AFTER and (rate := self._gauge.rate):
            self._tell_if_long((self._size - done) / rate, rate)

    def _tell_if_long(self, seconds: float, rate: float) -> None:
        if seconds < _LONG:
            return
        by_size = self._size / rate > self._files / _FILE_RATE
        self._reporter.notice(
            f"Sending {format_bytes(self._size)} in {limits.count_files(self._files)} takes about "
            f"{format_duration(seconds)} at {format_bytes(rate)}/s. "
            f"{limits.ways_out(self._new, by_size=by_size)}. An interrupt keeps what has arrived."
        )
        self._new = {}
