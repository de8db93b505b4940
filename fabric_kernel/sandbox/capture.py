"""Takes a snapshot of a runtime into the host's store. Nothing in the runtime changes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fabric_kernel.sandbox.runtime import Runtime, Saved
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import together

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest


@dataclass
class Taken:
    manifest: Manifest
    bytes_new: int


def manifest_of(session: HostSession, runtime: Runtime, **details: Any) -> Manifest:
    from fabric_kernel.snapshots import Manifest

    origin: dict[str, Any] = {"workspace": str(session.root), "notebook": session.notebook}
    origin |= {"provider": runtime.label, "python": runtime.python, "untrusted": runtime.untrusted}
    return Manifest(**origin | details)


async def bring_home(session: HostSession, runtime: Runtime, saved: Saved, **details: Any) -> Taken:
    """Store variables that were saved at `runtime`. `details` are further fields of the manifest."""
    bytes_new, packages = await together(runtime.fetch(saved), runtime.packages_in_use(saved["modules"]))
    manifest = manifest_of(session, runtime, variables=saved, packages=packages, **details)
    if next_cell := saved["execution_count"]:
        manifest.note = {"cell": next_cell - 1} | manifest.note
    await asyncio.to_thread(session.store.add, manifest)
    return Taken(manifest, bytes_new)


async def take_snapshot(
    session: HostSession,
    runtime: Runtime,
    *,
    files: bool = True,
    brief: bool = False,
    on_saved: Callable[[], None] = lambda: None,
    **details: Any,
) -> Taken:
    """Variables, packages and files; with `brief`, not all of a large project's.

    `details` are further fields of the manifest.
    """
    from fabric_kernel.workspace.capture import capture_files

    session.reporter.progress("Saving variables")
    saved = await runtime.save()
    try:
        on_saved()
        if not files:
            return await bring_home(session, runtime, saved, **details)
        await runtime.sync()
        captured = await capture_files(runtime.workspace, session.store, brief=brief)
        details |= {"files": captured.entries, "skipped_files": captured.skipped}
        taken = await bring_home(
            session, runtime, saved, written=sorted(runtime.workspace.written), **details
        )
        taken.bytes_new += captured.bytes_new
        return taken
    finally:
        await runtime.release(saved)
