"""The ways to be done with a sandbox. Whatever one can't finish is left to the watchdog."""

from __future__ import annotations

import asyncio
import contextlib

from fabric_kernel.errors import FabricError, SandboxGoneError
from fabric_kernel.sandbox.box import Box
from fabric_kernel.sandbox.claim import Claim
from fabric_kernel.sandbox.records import Record

_AGENT_SECONDS = 10.0


def stays_running(record: Record) -> str:
    name = record.target.name or record.target.pod or record.id
    return (
        f"The machine '{name}' on {record.target.label} is yours: Fabric leaves it running when it is done."
    )


async def stop(box: Box, *, even_persistent: bool = False) -> None:
    """Bring the last files home, then end the sandbox. If it raises, the watchdog goes on trying."""
    try:
        if box.record.synced and not box.provider.local:
            with contextlib.suppress(SandboxGoneError):
                await box.while_reachable(box.level())
                _expect_no_more_files(box)
        await stop_agent(box)
        await box.claim.destroy(even_persistent=even_persistent)
    finally:
        await leave(box)


async def discard(box: Box) -> None:
    """End a sandbox that holds none of the user's work. It never raises."""
    _expect_no_more_files(box)
    try:
        await stop_agent(box)
    finally:
        await discard_machine(box.claim)


def _expect_no_more_files(box: Box) -> None:
    """Should this process die while the copy is being removed, the watchdog must not sync with it."""
    with contextlib.suppress(OSError):
        box.record.update(synced=False)


async def discard_machine(claim: Claim) -> None:
    try:
        await asyncio.sleep(0)  # A failed `launch_ahead` stops here until there is an event loop.
        with contextlib.suppress(FabricError, OSError):
            await claim.destroy()
    finally:
        await claim.let_go()


async def stop_agent(box: Box) -> None:
    """End the sandbox's processes and remove its folders, which matters where the machine stays."""
    box.kernel.on_end = lambda error: None
    try:
        # A link that never opened has no workspace.
        if box.link.workspace and box.link.failure is None:
            with contextlib.suppress(FabricError, TimeoutError):
                async with asyncio.timeout(1 if box.link.trouble else _AGENT_SECONDS):
                    await box.files.close()
                    await box.link.stop_agent()
                box.claim.agent_ended = True
    finally:
        await box.hang_up()


async def detach(box: Box, seconds: float | None, *, may_pause: bool = True) -> None:
    """Leave the sandbox running for this long, or paused if it is idle and its provider can do that."""
    await box.while_reachable(box.level())
    pause = may_pause and box.provider.pausable and not await box.while_reachable(box.is_at_work())
    await box.claim.keep(seconds)
    try:
        await box.end_at(box.record.until)
        box.kernel.on_end = lambda error: None
        await box.link.call("kernel.detach")
        await box.hang_up()
        if pause:
            with contextlib.suppress(FabricError):  # It then runs on, as the user asked.
                await box.claim.pause()
    finally:
        await leave(box)


async def retire(box: Box, keep_for: float | None = None) -> None:
    """Be done with a sandbox that cells have left: stop it, or keep it for that long. It never raises."""
    try:
        if not box.claim.is_mine or box.link.failure:
            await leave(box)
        elif keep_for:
            await _keep(box, keep_for)
        else:
            await stop(box)
    except (FabricError, OSError) as error:
        box.site.reporter.notice(f"{error} Fabric keeps trying to bring its files home and stop it.")


async def _keep(box: Box, seconds: float) -> None:
    try:
        await detach(box, seconds)
    except (FabricError, OSError):
        try:
            await box.claim.keep(seconds)  # Its last files come home at its end.
        finally:
            await leave(box)


async def leave(box: Box) -> None:
    """Hang up. The watchdog then ends the sandbox, unless it is kept or another process has it."""
    try:
        await box.hang_up()
    finally:
        await box.claim.let_go()
