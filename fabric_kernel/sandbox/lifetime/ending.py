"""The ways to be done with a sandbox. Whatever one can't finish is left to the watchdog."""

from __future__ import annotations

import asyncio
import contextlib

from fabric_kernel.common.requests import kernel as kernel_requests
from fabric_kernel.errors import FabricError, SandboxGoneError
from fabric_kernel.sandbox.lifetime.claim import Claim
from fabric_kernel.sandbox.lifetime.record import Record
from fabric_kernel.sandbox.live import LiveSandbox

_AGENT_SECONDS = 10.0


def stays_running(record: Record) -> str:
    name = record.target.name or record.target.pod or record.id
    return (
        f"The machine '{name}' on {record.target.label} is yours: Fabric leaves it running when it is done."
    )


async def stop(sandbox: LiveSandbox, *, even_persistent: bool = False) -> None:
    """Bring the last files home, then end the sandbox. If it raises, the watchdog goes on trying."""
    try:
        if sandbox.record.synced and not sandbox.provider.local:
            with contextlib.suppress(SandboxGoneError):
                await sandbox.while_reachable(sandbox.sync())
                _expect_no_more_files(sandbox)
        await stop_agent(sandbox)
        await sandbox.claim.destroy(even_persistent=even_persistent)
    finally:
        await leave(sandbox)


async def discard(sandbox: LiveSandbox) -> None:
    """End a sandbox that holds none of the user's work. It never raises."""
    _expect_no_more_files(sandbox)
    try:
        await stop_agent(sandbox)
    finally:
        await discard_machine(sandbox.claim)


def _expect_no_more_files(sandbox: LiveSandbox) -> None:
    """Should this process die while the copy is being removed, the watchdog must not sync with it."""
    with contextlib.suppress(OSError):
        sandbox.record.update(synced=False)


async def discard_machine(claim: Claim) -> None:
    try:
        await asyncio.sleep(0)  # A failed `launch_ahead` stops here until there is an event loop.
        with contextlib.suppress(FabricError, OSError):
            await claim.destroy()
    finally:
        await claim.let_go()


async def stop_agent(sandbox: LiveSandbox) -> None:
    """End the sandbox's processes and remove its folders, which matters where the machine stays."""
    sandbox.kernel.on_end = lambda error: None
    try:
        # A link that never opened has no workspace.
        if sandbox.link.workspace and sandbox.link.failure is None:
            with contextlib.suppress(FabricError, TimeoutError):
                async with asyncio.timeout(1 if sandbox.link.trouble else _AGENT_SECONDS):
                    await sandbox.files.close()
                    await sandbox.link.stop_agent()
                sandbox.claim.agent_ended = True
    finally:
        await sandbox.hang_up()


async def detach(sandbox: LiveSandbox, seconds: float | None, *, may_pause: bool = True) -> None:
    """Leave the sandbox running for this long, or paused if it is idle and its provider can do that."""
    await sandbox.while_reachable(sandbox.sync())
    pause = (
        may_pause and sandbox.provider.pausable and not await sandbox.while_reachable(sandbox.is_at_work())
    )
    await sandbox.claim.keep(seconds)
    try:
        await sandbox.end_at(sandbox.record.until)
        sandbox.kernel.on_end = lambda error: None
        await sandbox.link.call(kernel_requests.detach)
        await sandbox.hang_up()
        if pause:
            with contextlib.suppress(FabricError):  # It then runs on, as the user asked.
                await sandbox.claim.pause()
    finally:
        await leave(sandbox)


async def retire(sandbox: LiveSandbox, keep_for: float | None = None) -> None:
    """Be done with a sandbox that cells have left: stop it, or keep it for that long. It never raises."""
    try:
        if not sandbox.claim.is_mine or sandbox.link.failure:
            await leave(sandbox)
        elif keep_for:
            await _keep(sandbox, keep_for)
        else:
            await stop(sandbox)
    except (FabricError, OSError) as error:
        sandbox.session.reporter.notice(f"{error} Fabric keeps trying to bring its files home and stop it.")


async def _keep(sandbox: LiveSandbox, seconds: float) -> None:
    try:
        await detach(sandbox, seconds)
    except (FabricError, OSError):
        try:
            await sandbox.claim.keep(seconds)  # Its last files come home at its end.
        finally:
            await leave(sandbox)


async def leave(sandbox: LiveSandbox) -> None:
    """Hang up. The watchdog then ends the sandbox, unless it is kept or another process has it."""
    try:
        await sandbox.hang_up()
    finally:
        await sandbox.claim.let_go()
