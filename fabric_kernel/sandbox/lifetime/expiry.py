"""How long a sandbox runs when no process owns it."""

from __future__ import annotations

import time

from fabric_kernel.providers.registry import load_provider
from fabric_kernel.sandbox.lifetime.claim import Claim
from fabric_kernel.sandbox.lifetime.record import Record
from fabric_kernel.sandbox.live import LiveSandbox

_BILLED_SECONDS = 3600.0
_FREE_SECONDS = 24 * 3600.0


def time_when_detached(record: Record) -> float:
    """The default, which is short where the sandbox is billed."""
    billed = load_provider(record.target.provider).billed
    return record.target.keep_running or (_BILLED_SECONDS if billed else _FREE_SECONDS)


async def keep_new(claim: Claim, sandbox: LiveSandbox | None) -> float | None:
    """Let a new sandbox outlive this process, and return for how long. None is until it is stopped.

    If this fails or is cancelled, the sandbox is not kept. `sandbox` is None for a machine without an agent.
    """
    provider = claim.provider
    seconds = provider.target.ttl or (_BILLED_SECONDS if provider.billed or provider.leased else None)
    until = claim.record.ttl_ends or (seconds and time.time() + seconds)
    await claim.lease_until(until)
    if sandbox:
        await sandbox.end_at(until)
    claim.record.update(kept=True, until=until)
    return seconds
