"""Moving state from a place into the store, and from the store into a place."""

from __future__ import annotations

import asyncio
import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fabric_kernel.errors import TrustError
from fabric_kernel.sandbox.runtime import ON_HOST, Runtime, Saved
from fabric_kernel.sandbox.session import HostSession

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest

FileChoice = str | list[str]
"""`cells`, `all`, `none`, or paths within the workspace."""


@dataclass
class Taken:
    manifest: Manifest
    bytes_new: int


@dataclass
class Moved:
    carried: list[str] = field(default_factory=list)
    not_carried: list[dict[str, Any]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    bytes_sent: int = 0
    files: dict[str, list[str]] = field(default_factory=dict)
    """For a restore: the paths that were `restored`, `added`, `removed` and `kept`."""


@dataclass
class Touched:
    """What a restore has changed so far."""

    paths: list[str] = field(default_factory=list)
    variables: bool = False


def check_trust(untrusted: bool, label: str, trust: bool) -> None:
    if untrusted and label in ON_HOST and not trust:
        raise TrustError(
            f"This state has been in an isolated sandbox or was imported, and loading it on {label} can run "
            "any code as you. Add --trust if you trust all that ran there, or choose an isolated target."
        )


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
    """Variables, packages and files. Nothing at `runtime` changes."""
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


async def deliver(
    session: HostSession,
    manifest: Manifest,
    runtime: Runtime,
    *,
    replace: bool = True,
    touched: Touched | None = None,
) -> Moved:
    """Load a snapshot's packages and variables at `runtime`. The caller has checked trust."""
    if manifest.variables is None:
        return Moved()
    # A pin of its own, because this very place may still hold the state under the stored one.
    saved = {**manifest.variables, "pin": os.urandom(8).hex()}
    manifest = dataclasses.replace(manifest, variables=saved)
    if manifest.untrusted:
        runtime.distrust()
    try:
        sent, notices = await runtime.stock(manifest)
        session.reporter.progress(f"Loading variables on {runtime.label}")
        if touched:
            touched.variables = True
        moved = describe_load(await runtime.load(saved, replace=replace))
    finally:
        await runtime.release(saved)
    moved.bytes_sent, moved.notices = sent, notices + moved.notices
    return moved


def describe_load(loaded: dict[str, Any]) -> Moved:
    lost = sorted(loaded["not_carried"], key=lambda entry: entry["name"])
    return Moved(loaded["carried"], lost, loaded["notices"])


async def put_back(
    session: HostSession,
    manifest: Manifest,
    runtime: Runtime,
    files: FileChoice,
    touched: Touched | None = None,
) -> Moved:
    """A snapshot's files, then its variables."""
    changed: dict[str, list[str]] = {}
    sent = 0
    if manifest.files is not None and files != "none":
        await runtime.sync()
        partial = bool(manifest.note.get("partial"))
        restored = await runtime.workspace.restore(
            session.store, manifest.files, manifest.written, files, partial=partial
        )
        changed = {kind: list(getattr(restored, kind)) for kind in ("restored", "added", "removed", "kept")}
        if touched:
            touched.paths = changed["restored"] + changed["added"] + changed["removed"]
        sent = await runtime.sync()
    moved = await deliver(session, manifest, runtime, touched=touched)
    moved.bytes_sent += sent
    moved.files = changed
    return moved
