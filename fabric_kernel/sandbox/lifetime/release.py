"""Visits or ends a sandbox from its record, in a process that did not make it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator

from fabric_kernel.errors import NoPythonError, SandboxGoneError
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime import ending
from fabric_kernel.sandbox.lifetime.record import Record
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.session import HostSession


@contextlib.asynccontextmanager
async def visit(session: HostSession, record: Record) -> AsyncIterator[LiveSandbox]:
    """The sandbox without its kernel's messages, which stay with its owner."""
    async with startup.claim_on(session, record) as claim:
        sandbox = await startup.reopen(session, claim)
        try:
            yield sandbox
        finally:
            await sandbox.hang_up()


async def stop_recorded(session: HostSession, record: Record, *, even_persistent: bool = False) -> None:
    """Bring the last files home, end the sandbox and forget it. Harmless if it is gone."""
    if not os.path.isdir(record.workspace):
        record.update(synced=False)  # A deleted project must not come back.
    async with startup.claim_on(session, record) as claim:
        # The agent is needed to bring files home, or to clear up on a machine that stays.
        goes_whole = claim.provider.owns_machine and not record.machine.persistent
        if not claim.provider.local and (record.synced or not goes_whole):
            with contextlib.suppress(SandboxGoneError, NoPythonError):
                sandbox = await startup.reopen(session, claim, revive=True)
                await ending.stop(sandbox, even_persistent=even_persistent)
                return
        claim.agent_ended = True
        await claim.destroy(even_persistent=even_persistent)
