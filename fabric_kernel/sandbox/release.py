"""Visits or ends a sandbox from its record, in a process that did not make it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator

from fabric_kernel.errors import NoPythonError, SandboxGoneError
from fabric_kernel.sandbox import ending, starting
from fabric_kernel.sandbox.box import Box
from fabric_kernel.sandbox.records import Record
from fabric_kernel.sandbox.site import Site


@contextlib.asynccontextmanager
async def visit(site: Site, record: Record) -> AsyncIterator[Box]:
    """The sandbox without its kernel's messages, which stay with its owner."""
    async with starting.claim_on(site, record) as claim:
        box = await starting.reopen(site, claim)
        try:
            yield box
        finally:
            await box.hang_up()


async def stop_recorded(site: Site, record: Record, *, even_persistent: bool = False) -> None:
    """Bring the last files home, end the sandbox and forget it. Harmless if it is gone."""
    if not os.path.isdir(record.workspace):
        record.update(synced=False)  # A deleted project must not come back.
    async with starting.claim_on(site, record) as claim:
        # The agent is needed to bring files home, or to clear up on a machine that stays.
        goes_whole = claim.provider.owns_machine and not record.machine.persistent
        if not claim.provider.local and (record.synced or not goes_whole):
            with contextlib.suppress(SandboxGoneError, NoPythonError):
                box = await starting.reopen(site, claim, revive=True)
                await ending.stop(box, even_persistent=even_persistent)
                return
        claim.agent_ended = True
        await claim.destroy(even_persistent=even_persistent)
