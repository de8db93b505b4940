"""Loads a snapshot from the host's store into a runtime."""

from __future__ import annotations

import asyncio
import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fabric_kernel.errors import TrustError
from fabric_kernel.migration.kept import recalled
from fabric_kernel.reporter import some_of
from fabric_kernel.sandbox.runtime import ON_HOST, Runtime, Saved
from fabric_kernel.sandbox.session import HostSession

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest

FileChoice = str | list[str]
"""`cells`, `all`, `none`, or paths within the workspace."""


@dataclass
class Moved:
    carried: list[str] = field(default_factory=list)
    not_carried: list[dict[str, Any]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    bytes_sent: int = 0
    files: dict[str, list[str]] = field(default_factory=dict)
    """For a restore: the paths that were `restored`, `added`, `removed` and `kept`."""

    def failed_to_load(self, saved: Saved) -> list[str]:
        """The variables that were saved, yet did not come back."""
        return [entry["name"] for entry in self.not_carried if entry["name"] in saved["variables"]]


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


async def deliver(
    session: HostSession,
    manifest: Manifest,
    runtime: Runtime,
    *,
    replace: bool = True,
    touched: Touched | None = None,
    keep: Sequence[str] = (),
) -> Moved:
    """Load a snapshot's packages and variables at `runtime`. The caller has checked trust.

    The variables in `keep` stay as they are, unless the snapshot has their names.
    """
    if manifest.kept_as:
        manifest = await recalled(session, manifest, runtime)
    elif manifest.variables:
        # A pin of its own, because this very runtime may still hold the state under the stored one.
        manifest = dataclasses.replace(manifest, variables=manifest.variables | {"pin": os.urandom(8).hex()})
    if not manifest.variables:
        return Moved()
    saved = {**manifest.variables, "keep": list(keep)}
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


async def keep_what_failed(session: HostSession, manifest: Manifest, moved: Moved, name: str) -> None:
    """A variable that did not load is now only in `manifest`, so that is kept under `name`, and named."""
    from fabric_kernel.snapshots.manifest import new_id

    if not (manifest.variables and (failed := moved.failed_to_load(manifest.variables))):
        return
    if manifest.kind == "autosave":  # Later ones would soon displace it.
        manifest = dataclasses.replace(manifest, id=new_id())
    if not manifest.name:
        manifest = dataclasses.replace(manifest, name=name, kind="safety")
        await asyncio.to_thread(session.store.replace, manifest)
    moved.notices.append(
        f"{some_of(failed)} did not load here, and can be had from the snapshot {manifest.name}: "
        f"`%fabric restore {manifest.id} --on {manifest.provider}`."
    )


def describe_load(loaded: dict[str, Any]) -> Moved:
    lost = sorted(loaded["not_carried"], key=lambda entry: entry["name"])
    return Moved(loaded["carried"], lost, loaded["notices"])


async def put_back(
    session: HostSession,
    manifest: Manifest,
    runtime: Runtime,
    files: FileChoice,
    touched: Touched | None = None,
    keep: Sequence[str] = (),
) -> Moved:
    """A snapshot's files, then its variables."""
    from fabric_kernel.workspace.restore import restore_files

    changed: dict[str, list[str]] = {}
    sent = 0
    if manifest.files is not None and files != "none":
        await runtime.sync()
        partial, paths = bool(manifest.note.get("partial")), touched.paths if touched else None
        restored = await restore_files(
            runtime.workspace,
            session.store,
            manifest.files,
            manifest.written,
            files,
            partial=partial,
            left_out=manifest.skipped_files,
            changed=paths,
        )
        changed = {kind: list(getattr(restored, kind)) for kind in ("restored", "added", "removed", "kept")}
        sent = (await runtime.sync()).bytes
    moved = await deliver(session, manifest, runtime, touched=touched, keep=keep)
    moved.bytes_sent += sent
    moved.files = changed
    return moved
