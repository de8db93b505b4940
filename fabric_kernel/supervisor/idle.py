"""The one rule for stopping idle sandboxes, the notebook's own and those of `%%fabric` alike."""

from __future__ import annotations

from fabric_kernel.reporter import format_duration
from fabric_kernel.sandbox.live import LiveSandbox


def idle_limit(sandbox: LiveSandbox) -> float | None:
    """The seconds without use after which it is stopped. None for one that costs nobody anything."""
    holds_shared_gpu = sandbox.is_disposable and bool(sandbox.target.gpu)
    if sandbox.is_persistent or not (sandbox.is_billed or holds_shared_gpu):
        return None
    return sandbox.session.settings.idle_stop


class IdleTimer:
    """Work in the background counts as use, so only a time limit ends a working thread or process."""

    def __init__(self, sandbox: LiveSandbox) -> None:
        self._sandbox = sandbox
        self._restarted = 0.0
        self._warned_of: float | None = None

    def restart(self) -> None:
        """Wait the whole limit again."""
        self._restarted = self._sandbox.session.clock.now()

    async def is_due(self, last_used: float) -> bool:
        sandbox, limit = self._sandbox, idle_limit(self._sandbox)
        now = sandbox.session.clock.now()
        if limit is None or now - max(last_used, self._restarted) < limit or not sandbox.is_connected:
            return False
        if not await sandbox.is_at_work():
            return True
        self.restart()
        if self._warned_of != last_used:
            self._warned_of = last_used
            sandbox.session.reporter.warn(
                f"Sandbox {sandbox.id} has run no cell for {format_duration(now - last_used)}, but keeps "
                "running, because work is running in the background. It stops once that has ended, or with "
                f"`%fabric stop {sandbox.id}`."
            )
        return False
