"""The one phase that a sandbox is in, as this process sees it, and the changes that are possible."""

from __future__ import annotations

import enum

from fabric_kernel.config.log import log
from fabric_kernel.errors import FabricError
from fabric_kernel.events import Event


class Phase(enum.StrEnum):
    STARTING = "starting"
    LIVE = "live"
    RECONNECTING = "reconnecting"
    """The link is down and is being mended. Work in the sandbox goes on."""
    CRASHED = "crashed"
    """The kernel's process has ended. The next cell starts another."""
    STOPPING = "stopping"
    """Its ending has begun. If this process can't finish that, the watchdog does."""
    STOPPED = "stopped"
    PARKED = "parked"
    """It was saved and stopped because it was idle."""
    DETACHED = "detached"
    """It runs without this process: on its own, for another owner, or until its watchdog ends it."""
    GONE = "gone"
    """The link to it has ended for good, and this process did not ask for that."""

    @property
    def is_in_use(self) -> bool:
        """Whether this process may still run cells there, if need be after a wait or a restart."""
        return self in _IN_USE


_IN_USE = {Phase.STARTING, Phase.LIVE, Phase.RECONNECTING, Phase.CRASHED}
_WAYS_OUT = {Phase.STOPPING, Phase.DETACHED, Phase.GONE}

TRANSITIONS: dict[Phase, set[Phase]] = {
    Phase.STARTING: {Phase.LIVE, Phase.RECONNECTING, Phase.CRASHED, *_WAYS_OUT},
    Phase.LIVE: {Phase.RECONNECTING, Phase.CRASHED, *_WAYS_OUT},
    Phase.RECONNECTING: {Phase.LIVE, Phase.CRASHED, *_WAYS_OUT},
    Phase.CRASHED: {Phase.LIVE, Phase.RECONNECTING, *_WAYS_OUT},
    # A sandbox that has the only copy of a file is detached instead of stopped.
    Phase.STOPPING: {Phase.STOPPED, Phase.PARKED, Phase.DETACHED},
    Phase.STOPPED: set(),
    Phase.PARKED: set(),
    Phase.DETACHED: set(),
    Phase.GONE: set(),
}


class Lifecycle:
    """The only writer of a sandbox's phase."""

    def __init__(self, sandbox_id: str) -> None:
        self.on_change: Event[[Phase, FabricError | None]] = Event()
        """Gets the new phase and, if cells can't run in it, the error that says why."""
        self._id, self._phase = sandbox_id, Phase.STARTING
        self._cause: FabricError | None = None

    @property
    def phase(self) -> Phase:
        return self._phase

    @property
    def cause(self) -> FabricError | None:
        return self._cause

    def enter(self, phase: Phase, cause: FabricError | None = None) -> None:
        if phase is self._phase:
            return
        if phase not in TRANSITIONS[self._phase]:
            raise RuntimeError(f"Sandbox {self._id} can't go from {self._phase} to {phase}")
        log.debug("%s: %s -> %s", self._id, self._phase, phase)
        self._phase, self._cause = phase, cause
        self.on_change.emit(phase, cause)
