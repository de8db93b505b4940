"""The commands that change where cells run, or what they find there."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, UnreachableError
from fabric_kernel.migration.delivery import FileChoice, Moved, check_trust, keep_what_failed
from fabric_kernel.migration.handoff import BEFORE_HANDOFF, bytes_from, catalog_for, hand_off, refuse_losses
from fabric_kernel.migration.kept import fetched, target_of
from fabric_kernel.migration.restore import BEFORE_RESTORE, check_restorable, restore_in_new, restore_into
from fabric_kernel.packages import host_catalog
from fabric_kernel.packages.layers import ON_HOST_PYTHON
from fabric_kernel.sandbox import recorded, startup
from fabric_kernel.sandbox.capture import take_snapshot
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.record import Record
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.supervisor.absence import Gone, Parked
from fabric_kernel.supervisor.history import Step
from fabric_kernel.supervisor.supervisor import Supervisor

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest

HOST = Target("host")
"""The extension's own shell."""


async def is_current(supervisor: Supervisor, target: Target) -> bool:
    sandbox = await supervisor.started()
    return sandbox.target == target if sandbox else target == HOST and supervisor.absence is None


async def save_first(supervisor: Supervisor, name: str) -> Manifest | None:
    """Snapshot the sandbox that is about to be left, unless it holds nothing."""
    sandbox = await supervisor.started()
    if sandbox is None or supervisor.history.present.blank or not sandbox.has_kernel:
        return None
    with_files = await sandbox.sync_before_leaving()
    taken = await sandbox.while_reachable(
        take_snapshot(supervisor.session, sandbox, files=with_files, brief=True, name=name, kind="safety")
    )
    supervisor.saved_as(taken.manifest)
    return taken.manifest


async def use(supervisor: Supervisor, target: Target) -> Manifest | None:
    """Returns the snapshot of the state that was left."""
    if target != HOST:
        startup.check_target(supervisor.session, target)
    try:
        before = await save_first(supervisor, "before-use")
    except UnreachableError as error:
        raise UnreachableError(
            f"{error} To go on without its variables, run `%fabric stop` first."
        ) from error
    if supervisor.sandbox and not before:
        await supervisor.sandbox.sync_before_leaving()
    sandbox = None if target == HOST else await _empty_sandbox(supervisor, target)
    await supervisor.switch(sandbox, Step(supervisor.cell, blank=sandbox is not None))
    return before


async def _empty_sandbox(supervisor: Supervisor, target: Target) -> LiveSandbox:
    catalog, prepared = await _on_offer(supervisor, target), supervisor.prepared.get(target)
    sandbox = (await prepared.take() if prepared else None) or await startup.create(
        supervisor.session, target
    )
    try:
        if catalog:
            await sandbox.offer(catalog)
    except BaseException:
        await sandbox.discard()
        raise
    return sandbox


async def _on_offer(supervisor: Supervisor, target: Target) -> dict[str, Any] | None:
    """The packages of the environment where the notebook started, unless `target` has them anyway."""
    sandbox = await supervisor.started()
    if source := (sandbox if sandbox and sandbox.is_connected else supervisor.host):
        return await catalog_for(source, target)
    if isinstance(supervisor.absence, Parked):
        return supervisor.absence.catalog
    if target.provider in ON_HOST_PYTHON and not target.python:
        return None
    # The sandbox that knew has gone, or none was started.
    catalog = await asyncio.to_thread(host_catalog)
    return {"home_sites": [], "packages": [each for each in catalog["packages"] if not each.get("private")]}


async def handoff(
    supervisor: Supervisor, target: Target, *, strict: bool, trust: bool, keep_old: float | None
) -> Moved:
    session = supervisor.session
    if await supervisor.started() is None and not (supervisor.host or supervisor.absence):
        await use(supervisor, target)
        return Moved()
    source = await supervisor.ready()
    details = supervisor.autosaver.details(source)
    if target == HOST:
        assert supervisor.host
        check_trust(source.untrusted, "host", trust)
        received_before = bytes_from(source)
        await source.sync_before_leaving()
        sandbox, taken = None, await take_snapshot(session, source, files=False, **details)
        if strict:
            refuse_losses(taken.manifest.variables or {})
        moved, _ = await restore_into(session, taken.manifest, supervisor.host, trust=trust)
        moved.bytes_sent = (bytes_from(source) - received_before) or moved.bytes_sent
        await keep_what_failed(session, taken.manifest, moved, BEFORE_HANDOFF)
    else:
        check_trust(source.untrusted, target.provider, trust)
        prepared = supervisor.prepared.get(target)
        ready = await prepared.take() if prepared else None
        sandbox, taken, moved = await hand_off(
            session, source, target, strict=strict, trust=trust, prepared=ready, **details
        )
        if prepared and ready:
            supervisor.tasks.start(prepared.release_copy(), "Releasing what was sent ahead")
    supervisor.history.moved_as(taken.manifest.id, trusted=trust)
    await supervisor.switch(sandbox, None, keep_old=keep_old)
    return moved


async def preview(supervisor: Supervisor) -> dict[str, Any]:
    """What a handoff would move. Nothing is started or stored."""
    runtime = await supervisor.ready()
    saved = await runtime.save()
    await runtime.release(saved)
    files, file_bytes = await runtime.workspace.measure()
    packages = await runtime.packages_in_use(saved["modules"])
    return {
        **{key: saved[key] for key in ("carried", "not_carried", "notices")},
        "bytes_variables": saved["bytes"],
        "files": files,
        "bytes_files": file_bytes,
        "bytes_total": saved["bytes"] + file_bytes,
        "packages": [
            f"{package['name']}=={package['version']}"
            for package in packages
            if not package.get("dependency")
        ],
    }


async def restore(
    supervisor: Supervisor, manifest: Manifest, files: FileChoice, *, on: Target | None, trust: bool
) -> tuple[Moved, Manifest | None]:
    """Returns what was restored, and the snapshot of what it replaced."""
    session, step = supervisor.session, Step(supervisor.cell, snapshot_id=manifest.id, trusted=trust)
    if manifest.kept_as:
        on = on or target_of(manifest)
        if on == target_of(manifest):
            step.snapshot_id = None  # The machine's next autosave takes its place.
        else:
            manifest = await fetched(session, manifest)
    if on is None and isinstance(supervisor.absence, Gone | Parked):
        on = supervisor.absence.target
    if on is None or await is_current(supervisor, on):
        moved, replaced = await restore_into(session, manifest, await supervisor.ready(), files, trust=trust)
        supervisor.saved_as(replaced)
        supervisor.replaced(step if manifest.variables or manifest.kept_as else Step(supervisor.cell))
        return moved, replaced
    await check_restorable(session, manifest, on.provider, trust=trust)
    before = await save_first(supervisor, BEFORE_RESTORE)
    if on == HOST:
        assert supervisor.host
        moved, _ = await restore_into(session, manifest, supervisor.host, files, trust=trust)
        await supervisor.switch(None, step)
        return moved, before and dataclasses.replace(before, name="")  # The host's snapshot took its name.
    sandbox, moved = await restore_in_new(session, manifest, on, files, await _on_offer(supervisor, on))
    await supervisor.switch(sandbox, step)
    return moved, before


async def attach(supervisor: Supervisor, record: Record, *, force: bool) -> Manifest | None:
    """Returns the snapshot of the state that was left."""
    if record.owner_lives and not force:
        raise record.in_use("add --force")
    before = await save_first(supervisor, "before-attach")
    sandbox = await recorded.attach(supervisor.session, record)
    await supervisor.switch(sandbox, Step(supervisor.cell))
    with contextlib.suppress(asyncio.CancelledError):  # The move is made; the rest of the output follows.
        await sandbox.catch_up()
    return before


async def stop(
    supervisor: Supervisor, reason: Reason = Reason.STOP, *, delete_machine: bool = False
) -> Manifest | None:
    """End the current sandbox. Returns the snapshot of its state."""
    try:
        before = await save_first(supervisor, "before-stop")
    except FabricError as error:
        if not (reason is Reason.FORCED or isinstance(error, UnreachableError)):
            raise type(error)(f"{error} `%fabric stop --force` stops without a snapshot.") from error
        before = None
        supervisor.session.reporter.notice(f"No snapshot was taken. {error}")
    sandbox = await supervisor.give_up()
    if sandbox and before:
        sandbox.autosaves.disown()
    if sandbox and sandbox.trouble and reason is not Reason.FORCED:
        await sandbox.leave()
        supervisor.session.reporter.notice("Fabric brings its files home and ends it once it can be reached.")
    elif sandbox:
        await sandbox.end(reason, delete_machine=delete_machine)
    return before
