"""Loads a snapshot from the host's store into a runtime."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fabric_kernel.errors import TrustError
from fabric_kernel.sandbox.runtime import ON_HOST, Runtime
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
) -> Moved:
    """Load a snapshot's packages and variables at `runtime`. The caller has checked trust."""
    if manifest.variables is None:
        return Moved()
    # A pin of its own, because this very runtime may still hold the state under the stored one.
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
        sent = (await runtime.sync()).bytes
    moved = await deliver(session, manifest, runtime, touched=touched)
    moved.bytes_sent += sent
    moved.files = changed
    return moved
