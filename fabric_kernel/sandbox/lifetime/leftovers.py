"""Removes what was left behind: strays of ours, unused folders, and deleted projects' caches."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from fabric_kernel.common.files.removal import remove_tree
from fabric_kernel.config.home import home_folder, vanished_origin
from fabric_kernel.errors import SandboxGoneError
from fabric_kernel.sandbox import scratch
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.inventory import Unrecorded
from fabric_kernel.sandbox.lifetime.record import Record
from fabric_kernel.sandbox.recorded import end_recorded, machine_of
from fabric_kernel.sandbox.session import HostSession

_YOUNG_SECONDS = 3600.0
"""A folder is made before the record that names it."""


async def end_stray(session: HostSession, record: Record) -> bool:
    """Its last files come home first. Returns False if someone has taken it up, or it is kept."""
    if record.refresh() and not record.is_stray:
        return False
    return await end_recorded(session, record, Reason.TIME_LIMIT if record.kept else Reason.SHUTDOWN)


async def forget_if_gone(session: HostSession, record: Record) -> bool:
    """A listing can lag, so the provider is asked about this very machine."""
    async with machine_of(session, record) as machine:
        try:
            await machine.provider.attach(record.machine)
        except SandboxGoneError:
            machine.note_agent_ended()
            await machine.release()
            return True
    return False


async def end_unrecorded(found: Unrecorded) -> bool:
    try:
        await found.provider.destroy(found.listing.machine)
    finally:
        await found.provider.close()
    return True


def leftover_folders(records: list[Record]) -> Iterator[Path]:
    used = {Path(record.workspace) for record in records}
    for parent in ("sandboxes", scratch.FOLDER, "workspaces"):
        for path in home_folder(parent).iterdir():
            with contextlib.suppress(OSError):
                # What cells wrote in a stand-in for the home folder is the user's work.
                in_use = any(path.iterdir()) if parent == "workspaces" else (path / "record.json").exists()
                if not (in_use or path in used) and path.stat().st_mtime < time.time() - _YOUNG_SECONDS:
                    yield path


def orphaned_caches(records: list[Record]) -> Iterator[Path]:
    """The package layers and file notes of deleted workspaces. A layer comes before the note on it."""
    used = [Path(folder) for record in records for folder in (record.project, record.workspace)]
    layers = home_folder("packages", "layers")
    for note in sorted([*layers.glob("*.json"), *home_folder("files").glob("*.json")]):
        if (workspace := vanished_origin(note)) and not any(each.is_relative_to(workspace) for each in used):
            if note.parent == layers and note.with_suffix("").is_dir():
                yield note.with_suffix("")
            yield note


def remove(path: Path) -> None:
    if path.is_dir():
        remove_tree(str(path))
    else:
        path.unlink(missing_ok=True)
