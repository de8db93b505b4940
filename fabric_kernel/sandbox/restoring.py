"""A restore as a transaction: what it replaces is saved first, and comes back if it fails."""

from __future__ import annotations

import asyncio
import dataclasses
from typing import TYPE_CHECKING

from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, SandboxTimeoutError, SnapshotError
from fabric_kernel.sandbox import ending, starting
from fabric_kernel.sandbox.box import Box
from fabric_kernel.sandbox.place import Place
from fabric_kernel.sandbox.site import Site
from fabric_kernel.sandbox.transfer import FileChoice, Moved, Touched, check_trust, put_back, take_snapshot

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest

BEFORE_RESTORE = "before-restore"


async def check_restorable(site: Site, manifest: Manifest, label: str, *, trust: bool) -> None:
    check_trust(manifest.untrusted and manifest.variables is not None, label, trust)
    site.reporter.progress("Checking the snapshot")
    await asyncio.to_thread(site.store.hold, manifest.chunks())
    await asyncio.to_thread(site.store.check, manifest)


async def restore(
    site: Site, manifest: Manifest, place: Place, files: FileChoice = "cells", *, trust: bool = False
) -> tuple[Moved, Manifest]:
    """Returns what was restored, and the snapshot of what it replaced."""
    await check_restorable(site, manifest, place.label, trust=trust)
    with_files = manifest.files is not None and files != "none"
    before = (await take_snapshot(site, place, files=with_files, name=BEFORE_RESTORE, kind="safety")).manifest
    touched = Touched()
    try:
        return await put_back(site, manifest, place, files, touched), before
    except (FabricError, OSError, asyncio.CancelledError) as error:
        if not (isinstance(place, Box) and place.link.failure):
            await _roll_back(site, before, place, touched, hung=isinstance(error, SandboxTimeoutError))
        raise


async def restore_in_new(
    site: Site, manifest: Manifest, target: Target, files: FileChoice
) -> tuple[Box, Moved]:
    """A new sandbox with a checked snapshot's state. After a failure it is gone, and files are as before."""
    box, touched, earlier = await starting.create(site, target), Touched(), None
    try:
        if manifest.files is not None and files != "none":
            earlier = await box.workspace.capture(site.store)
        return box, await put_back(site, manifest, box, files, touched)
    except BaseException:
        await ending.discard(box)
        if earlier and touched.paths:
            try:
                await box.workspace.restore(site.store, earlier.entries, choice=touched.paths)
            except FabricError as error:
                site.reporter.notice(f"Files stay rewound: {error} `%fabric snapshots` has the earlier ones.")
        raise


async def _roll_back(site: Site, before: Manifest, place: Place, touched: Touched, *, hung: bool) -> None:
    site.reporter.progress("Going back to the state before the restore")
    try:
        if isinstance(place, Box) and (hung or not place.kernel.running):
            await place.start_kernel(fresh=True)
        elif not touched.variables:
            before = dataclasses.replace(before, variables=None)
        await put_back(site, before, place, touched.paths or "none")
    except FabricError as error:
        raise SnapshotError(
            f"The restore failed, and so did going back: {error} "
            f"The earlier state is safe: `%fabric restore {before.id}`."
        ) from error
