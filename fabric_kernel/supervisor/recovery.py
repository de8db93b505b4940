"""Brings a step's variables back: for `undo`, after a crash, or in a new sandbox after an idle stop."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fabric_kernel.errors import FabricError, NotFoundError
from fabric_kernel.migration.delivery import Moved, check_trust, deliver, describe_load, keep_what_failed
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.capture import bring_home
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime, Saved
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.supervisor.absence import Parked
from fabric_kernel.supervisor.history import History, Step

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest

# The agent's news lacks the states that it has frozen but not yet saved. They are among the last so many.
_MAX_UNHEARD = 30
_MAX_LOSSES = 10


@dataclass
class Found:
    """A step's state. With neither field, it is an empty kernel."""

    saved: Saved | None = None
    manifest: Manifest | None = None
    """Set if it is in the host's store, and not in the sandbox."""


@contextlib.asynccontextmanager
async def find_step(session: HostSession, step: Step, runtime: Runtime) -> AsyncIterator[Found | None]:
    """The sandbox's own autosave comes first: it has what widgets changed later, and crosses no link."""
    autosave = None
    if isinstance(runtime, LiveSandbox) and step.sandbox_id == runtime.id and not step.blank:
        autosave = await runtime.autosaves.of_step(step.id)
    if autosave:
        try:
            yield Found(autosave["saved"])
        finally:
            await runtime.release(autosave["saved"])
    elif manifest := await asyncio.to_thread(_stored, session, step):
        yield Found(manifest.variables, manifest)
    else:
        yield Found() if step.blank else None


def _stored(session: HostSession, step: Step) -> Manifest | None:
    try:
        return session.store.find(session.root, step.snapshot_id) if step.snapshot_id else None
    except NotFoundError:  # Later autosaves have displaced it, or the user has forgotten it.
        return None


async def load_step(
    session: HostSession, step: Step, found: Found, runtime: Runtime, *, trust: bool = False
) -> Moved:
    """A variable that could not be saved then, and has not been bound again since, stays as it is."""
    if found.saved is None:
        await runtime.clear()
        return Moved()
    saved = found.saved | {"keeps_unsaved": True}
    if found.manifest is None:
        return describe_load(await runtime.load(saved))
    check_trust(found.manifest.untrusted and not step.trusted, runtime.label, trust)
    return await deliver(session, dataclasses.replace(found.manifest, variables=saved), runtime)


def outlook(history: History) -> str:
    """What the user can expect after a crash, as a sentence."""
    earlier = history.steps[:-1]
    if any(step.snapshot_id or (step.sandbox_id and not step.blank) for step in earlier):
        return "The next cell runs in a new kernel, with the last state that was saved."
    return "The next cell runs in a new kernel, with no variables, since no autosave had been made."


def _what_changed(moved: Moved) -> str:
    lost = [f"{entry['name']} ({entry['reason'].rstrip('.')})" for entry in moved.not_carried[:_MAX_LOSSES]]
    lost += [entry["name"] for entry in moved.not_carried[_MAX_LOSSES:]]
    lines = [f"These could not be brought back: {', '.join(lost)}."] if lost else []
    return "".join(f" {line}" for line in (*lines, *moved.notices))


async def after_crash(sandbox: LiveSandbox, history: History, cause: str, cell: int) -> None:
    """Load the last autosave into the sandbox's new kernel, and tell the user what that has."""
    session, state = sandbox.session, "no variables."
    for age, step in enumerate(history.steps[::-1]):
        if age >= _MAX_UNHEARD and not step.is_saved:
            continue
        try:
            async with find_step(session, step, sandbox) as found:
                if found is None:
                    continue
                if found.saved:
                    moved = await load_step(session, step, found, sandbox)
                    await _keep_what_failed(sandbox, found, moved)
                    state = f"{step} from the autosave.{_what_changed(moved)}"
        except FabricError as error:
            if not sandbox.phase.is_in_use:
                raise
            await sandbox.clear()
            state = f"no variables, since {step} did not load: {error}"
            break
        history.rewind(step)
        session.reporter.notice(f"{cause} This is a new one, with {state}")
        return
    history.push(Step(cell, blank=True))
    session.reporter.notice(f"{cause} This is a new one, with {state}")


async def _keep_what_failed(sandbox: LiveSandbox, found: Found, moved: Moved) -> None:
    assert found.saved
    if moved.failed_to_load(found.saved):
        manifest = found.manifest
        manifest = (
            manifest or (await bring_home(sandbox.session, sandbox, found.saved, kind="safety")).manifest
        )
        await keep_what_failed(sandbox.session, manifest, moved, "before-crash")


async def after_idle_stop(session: HostSession, parked: Parked) -> LiveSandbox:
    """A new sandbox with the variables and packages of the one that was stopped."""
    assert parked.step.snapshot_id
    manifest = await asyncio.to_thread(session.store.find, session.root, parked.step.snapshot_id)
    sandbox = await startup.create(session, parked.target)
    try:
        await sandbox.offer(parked.catalog)
        moved = await load_step(session, parked.step, Found(manifest.variables, manifest), sandbox)
        await keep_what_failed(session, manifest, moved, manifest.name)
    except BaseException:
        await sandbox.discard()
        raise
    session.reporter.notice(
        f"The sandbox had been stopped {parked.reason}. It is back, with its variables.{_what_changed(moved)}"
    )
    return sandbox
