"""A restore as a transaction: what it replaces is saved first, and comes back if it fails."""

from __future__ import annotations

import asyncio
import dataclasses
from typing import TYPE_CHECKING, Any

from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, SandboxTimeoutError, SnapshotError
from fabric_kernel.migration.delivery import FileChoice, Moved, Touched, check_trust, put_back
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.capture import take_snapshot
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime
from fabric_kernel.sandbox.session import HostSession

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest

BEFORE_RESTORE = "before-restore"


async def check_restorable(session: HostSession, manifest: Manifest, label: str, *, trust: bool) -> None:
    check_trust(manifest.untrusted and bool(manifest.variables or manifest.kept_as), label, trust)
    session.reporter.progress("Checking the snapshot")
    await asyncio.to_thread(session.store.hold, manifest.chunks())
    await asyncio.to_thread(session.store.check, manifest)


async def restore_into(
    session: HostSession,
    manifest: Manifest,
    runtime: Runtime,
    files: FileChoice = "cells",
    *,
    trust: bool = False,
) -> tuple[Moved, Manifest]:
    """Returns what was restored, and the snapshot of what it replaced."""
    await check_restorable(session, manifest, runtime.label, trust=trust)
    with_files = manifest.files is not None and files != "none"
    before = (
        await take_snapshot(session, runtime, files=with_files, name=BEFORE_RESTORE, kind="safety")
    ).manifest
    touched, unsaved = Touched(), [entry["name"] for entry in (before.variables or {})["not_carried"]]
    try:
        return await put_back(session, manifest, runtime, files, touched, keep=unsaved), before
    except (FabricError, OSError, asyncio.CancelledError) as error:
        if not isinstance(runtime, LiveSandbox) or runtime.phase.is_in_use:
            await _roll_back(session, before, runtime, touched, hung=isinstance(error, SandboxTimeoutError))
        raise


async def restore_in_new(
    session: HostSession,
    manifest: Manifest,
    target: Target,
    files: FileChoice,
    catalog: dict[str, Any] | None,
) -> tuple[LiveSandbox, Moved]:
    """A new sandbox with a checked snapshot's state. After a failure it is gone, and files are as before."""
    from fabric_kernel.workspace.capture import capture_files
    from fabric_kernel.workspace.restore import restore_files

    sandbox, touched, earlier = await startup.create(session, target), Touched(), None
    try:
        if catalog:
            await sandbox.offer(catalog)
        if manifest.files is not None and files != "none":
            earlier = await capture_files(sandbox.workspace, session.store)
        return sandbox, await put_back(session, manifest, sandbox, files, touched)
    except BaseException:
        await sandbox.discard()
        if earlier and touched.paths:
            try:
                await restore_files(sandbox.workspace, session.store, earlier.entries, choice=touched.paths)
            except FabricError as error:
                session.reporter.notice(
                    f"Files stay rewound: {error} `%fabric snapshots` has the earlier ones."
                )
        raise


async def _roll_back(
    session: HostSession, before: Manifest, runtime: Runtime, touched: Touched, *, hung: bool
) -> None:
    session.reporter.progress("Going back to the state before the restore")
    try:
        if isinstance(runtime, LiveSandbox) and (hung or not runtime.has_kernel):
            await runtime.start_kernel(fresh=True)
        elif not touched.variables:
            before = dataclasses.replace(before, variables=None)
        unsaved = [entry["name"] for entry in (before.variables or {}).get("not_carried", ())]
        await put_back(session, before, runtime, touched.paths or "none", keep=unsaved)
    except FabricError as error:
        raise SnapshotError(
            f"The restore failed, and so did going back: {error} "
            f"The earlier state is safe: `%fabric restore {before.id}`."
        ) from error
