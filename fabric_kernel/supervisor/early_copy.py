"""Brings a sandbox's state home ahead of a provider's limit, so that the last save sends only changes."""

from __future__ import annotations

import time

from fabric_kernel.sandbox.capture import bring_home
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.supervisor.history import History

SNAPSHOT = "before-limit"

_SLOW_LINE = 250_000.0
"""The bytes a second that are assumed until a copy has been timed."""
_ENOUGH_TO_TIME = 1 << 20
_MARGIN = 2
_LOOK_EVERY = 60.0


class EarlyCopy:
    """It takes the newest autosave, which can be had while a cell runs."""

    def __init__(self, sandbox: LiveSandbox, history: History) -> None:
        self._sandbox, self._history = sandbox, history
        self._size, self._rate = 0, _SLOW_LINE
        self._copied: tuple[str, int] | None = None
        self._next_look = 0.0

    @property
    def seconds_needed(self) -> float:
        """For the whole state to come home, with time to spare."""
        return _MARGIN * self._size / self._rate

    async def keep_up(self, spare_seconds: float) -> None:
        """Copy what is new, once a whole copy would take longer than the time that there is to spare."""
        sandbox, now = self._sandbox, self._sandbox.session.clock.now()
        if now < self._next_look or not sandbox.is_connected:
            return
        self._next_look = now + _LOOK_EVERY
        if not (autosave := await sandbox.autosaves.of_step(None)):
            return
        saved, version = autosave["saved"], (autosave["step"], autosave["serial"])
        try:
            self._size = saved["bytes"]
            if self.seconds_needed < spare_seconds or version == self._copied:
                return
            began = time.monotonic()
            taken = await bring_home(sandbox.session, sandbox, saved, name=SNAPSHOT, kind="safety")
            if taken.bytes_new >= _ENOUGH_TO_TIME:
                self._rate = taken.bytes_new / (time.monotonic() - began)
            self._copied = version
            for step in self._history.steps:
                if step.id == autosave["step"] and not step.snapshot_id:
                    step.snapshot_id = taken.manifest.id
        finally:
            await sandbox.release(saved)
        await sandbox.sync_before_leaving()  # Large files otherwise wait for the end.
