"""Takes a snapshot of a runtime into the host's store. Nothing in the runtime changes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fabric_kernel.sandbox.runtime import Runtime, Saved
from fabric_kernel.sandbox.session import HostSession

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest


@dataclass
class Taken:
    manifest: Manifest
    bytes_new: int


async def bring_home(session: HostSession, runtime: Runtime, saved: Saved, **details: Any) -> Taken:
    """Store variables that were saved at `runtime`. `details` are further fields of the manifest."""
    from fabric_kernel.snapshots import Manifest

    packages = await runtime.packages_in_use(saved["modules"])
    bytes_new = await runtime.fetch(saved)
    manifest = Manifest(
        workspace=str(session.root),
        notebook=session.notebook,
        provider=runtime.label,
        python=runtime.python,
        untrusted=runtime.untrusted,
        variables=saved,
        packages=packages,
        **details,
    )
    await asyncio.to_thread(session.store.add, manifest)
    return Taken(manifest, bytes_new)


async def take_snapshot(
    session: HostSession,
    runtime: Runtime,
    *,
    files: bool = True,
    on_saved: Callable[[], None] = lambda: None,
    **details: Any,
) -> Taken:
    """Variables, packages and files. `details` are further fields of the manifest."""
    session.reporter.progress("Saving variables")
    saved = await runtime.save()
    try:
        on_saved()
        if not files:
            return await bring_home(session, runtime, saved, **details)
        await runtime.sync()
        captured = await runtime.workspace.capture(session.store)
        details |= {"files": captured.entries, "skipped_files": captured.skipped}
        taken = await bring_home(
            session, runtime, saved, written=sorted(runtime.workspace.written), **details
        )
        taken.bytes_new += captured.bytes_new
        return taken
    finally:
        await runtime.release(saved)
