"""Moving state from a place into the store, and from the store into a place."""

from __future__ import annotations

import asyncio
import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fabric_kernel.errors import TrustError
from fabric_kernel.sandbox.place import ON_HOST, Place, Saved
from fabric_kernel.sandbox.site import Site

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


async def bring_home(site: Site, place: Place, saved: Saved, **details: Any) -> Taken:
    """Store variables that were saved at `place`. `details` are further fields of the manifest."""
    from fabric_kernel.snapshots import Manifest

    packages = await place.packages_in_use(saved["modules"])
    bytes_new = await place.fetch(saved)
    manifest = Manifest(
        workspace=str(site.root),
        notebook=site.notebook,
        provider=place.label,
        python=place.python,
        untrusted=place.untrusted,
        variables=saved,
        packages=packages,
        **details,
    )
    await asyncio.to_thread(site.store.add, manifest)
    return Taken(manifest, bytes_new)


async def take_snapshot(
    site: Site,
    place: Place,
    *,
    files: bool = True,
    on_saved: Callable[[], None] = lambda: None,
    **details: Any,
) -> Taken:
    """Variables, packages and files. Nothing at `place` changes."""
    site.reporter.progress("Saving variables")
    saved = await place.save()
    try:
        on_saved()
        if not files:
            return await bring_home(site, place, saved, **details)
        await place.level()
        captured = await place.workspace.capture(site.store)
        details |= {"files": captured.entries, "skipped_files": captured.skipped}
        taken = await bring_home(site, place, saved, written=sorted(place.workspace.written), **details)
        taken.bytes_new += captured.bytes_new
        return taken
    finally:
        await place.release(saved)


async def deliver(
    site: Site, manifest: Manifest, place: Place, *, replace: bool = True, touched: Touched | None = None
) -> Moved:
    """Load a snapshot's packages and variables at `place`. The caller has checked trust."""
    if manifest.variables is None:
        return Moved()
    # A pin of its own, because this very place may still hold the state under the stored one.
    saved = {**manifest.variables, "pin": os.urandom(8).hex()}
    manifest = dataclasses.replace(manifest, variables=saved)
    if manifest.untrusted:
        place.distrust()
    try:
        sent, notices = await place.stock(manifest)
        site.reporter.progress(f"Loading variables on {place.label}")
        if touched:
            touched.variables = True
        moved = describe_load(await place.load(saved, replace=replace))
    finally:
        await place.release(saved)
    moved.bytes_sent, moved.notices = sent, notices + moved.notices
    return moved


def describe_load(loaded: dict[str, Any]) -> Moved:
    lost = sorted(loaded["not_carried"], key=lambda entry: entry["name"])
    return Moved(loaded["carried"], lost, loaded["notices"])


async def put_back(
    site: Site, manifest: Manifest, place: Place, files: FileChoice, touched: Touched | None = None
) -> Moved:
    """A snapshot's files, then its variables."""
    changed: dict[str, list[str]] = {}
    sent = 0
    if manifest.files is not None and files != "none":
        await place.level()
        partial = bool(manifest.note.get("partial"))
        restored = await place.workspace.restore(
            site.store, manifest.files, manifest.written, files, partial=partial
        )
        changed = {kind: list(getattr(restored, kind)) for kind in ("restored", "added", "removed", "kept")}
        if touched:
            touched.paths = changed["restored"] + changed["added"] + changed["removed"]
        sent = await place.level()
    moved = await deliver(site, manifest, place, touched=touched)
    moved.bytes_sent += sent
    moved.files = changed
    return moved
