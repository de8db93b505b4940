"""Brings saved variables back: into a new kernel after a crash, or a new sandbox after an idle stop."""

from __future__ import annotations

import asyncio

from fabric_kernel.errors import FabricError
from fabric_kernel.migration.delivery import Moved, check_trust, deliver, describe_load
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.supervisor.absence import Parked
from fabric_kernel.supervisor.history import History, Step


async def load_step(session: HostSession, step: Step, runtime: Runtime, *, trust: bool = False) -> Moved:
    if step.held:
        return describe_load(await runtime.load(step.held))
    if step.snapshot_id is None:
        await runtime.clear()
        return Moved()
    manifest = await asyncio.to_thread(session.store.find, session.root, step.snapshot_id)
    check_trust(manifest.untrusted and not step.trusted, runtime.label, trust)
    return await deliver(session, manifest, runtime)


def outlook(history: History) -> str:
    """What the user can expect after a crash, as a sentence."""
    step = history.newest_saved()
    if step is None or step.blank:
        return "The next cell runs in a new kernel, with no variables, since no autosave had been made."
    return f"The next cell runs in a new kernel, with {step}."


def _losses(moved: Moved) -> str:
    names = ", ".join(entry["name"] for entry in moved.not_carried)
    return f" These could not be brought back: {names}." if names else ""


async def after_crash(sandbox: LiveSandbox, history: History, cause: str, cell: int) -> None:
    """Load the last autosave into the sandbox's new kernel, and tell the user what that has."""
    session, step = sandbox.session, history.newest_saved()
    try:
        moved = await load_step(session, step, sandbox) if step and not step.blank else None
    except FabricError as error:
        if not sandbox.phase.is_in_use:
            raise
        await sandbox.clear()
        history.push(Step(cell, blank=True))
        session.reporter.notice(
            f"{cause} This is a new one with no variables, since {step} did not load: {error}"
        )
        return
    if step:
        history.rewind(step)
    state = f"{step} from the autosave.{_losses(moved)}" if moved else "no variables."
    session.reporter.notice(f"{cause} This is a new one, with {state}")


async def after_idle_stop(session: HostSession, parked: Parked) -> LiveSandbox:
    """A new sandbox with the variables and packages of the one that was stopped."""
    sandbox = await startup.create(session, parked.target)
    try:
        await sandbox.offer(parked.catalog)
        moved = await load_step(session, parked.step, sandbox)
    except BaseException:
        await sandbox.discard()
        raise
    session.reporter.notice(
        f"The sandbox had been stopped {parked.reason}. It is back, with its variables.{_losses(moved)}"
    )
    return sandbox
