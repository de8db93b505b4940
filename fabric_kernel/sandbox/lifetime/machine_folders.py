"""The folders that projects have on machines whose disks last, as this computer knows them."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from fabric_kernel.common.files.removal import remove_tree
from fabric_kernel.config.home import home_folder, owner_id, write_atomically
from fabric_kernel.config.target import Target
from fabric_kernel.link import Link
from fabric_kernel.providers import Machine
from fabric_kernel.sandbox.lifetime.record import Record, all_records
from fabric_kernel.sandbox.scratch import is_scratch
from fabric_kernel.workspace import usage

_FORMAT = 1
_PARENT, _NOTE = "machines", "folder.json"


def project_path(target: Target, root: Path) -> str:
    """`Destination.project` for this workspace. The outer folder takes what cells write to `..`."""
    if target.dir or is_scratch(root):
        return target.dir or ""
    # Many tools stumble over spaces and other letters in the path of an environment or a build.
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", root.name).strip("-.")[:60] or "project"
    return f"{name}-{_digest(owner_id(), str(root))[:8]}/{name}"


@dataclass(frozen=True)
class MachineFolder:
    target: Target
    machine: Machine
    """How the last sandbox reached it."""
    disk: str
    """The same for all targets that lead to this disk, as a login node and its Slurm jobs do."""
    path: str
    workspace: str
    project: str
    """The notebook's folder, from which keys are found."""

    @property
    def name(self) -> str:
        return _digest(self.disk or self.target.label, self.path, self.workspace)

    @property
    def state_folder(self) -> Path:
        """Holds the ledger, which all who sync this folder share."""
        return home_folder(_PARENT) / self.name

    def users(self) -> list[str]:
        """The sandboxes that work in it, or that are starting and may be about to."""
        return [record.id for record in all_records() if self._may_serve(record)]

    def remember(self) -> None:
        content = {"format": _FORMAT, **dataclasses.asdict(self)}
        self.state_folder.mkdir(exist_ok=True)
        write_atomically(self.state_folder / _NOTE, json.dumps(content).encode())

    def forget(self) -> None:
        remove_tree(str(self.state_folder))

    def _may_serve(self, record: Record) -> bool:
        is_starting = not record.synced and record.workspace == self.workspace
        return record.machine_folder == self.name or (is_starting and not record.machine_folder)


def state_folder_for(record: Record, link: Link) -> Path:
    """Where the sandbox's ledger is. A folder that outlasts it is noted for `list` and `gc`."""
    is_a_copy = (record.destination or {}).get("project") and link.workspace and not record.shares_folder
    if not is_a_copy or link.temporary_disk or is_scratch(record.workspace):
        return record.home / "sync"
    folder = MachineFolder(
        record.target, record.machine, link.disk, link.workspace, record.workspace, record.project
    )
    if record.machine_folder != folder.name:
        with contextlib.suppress(OSError):  # On a full disk, the next sandbox does it.
            record.update(machine_folder=folder.name)
            folder.remember()
    return folder.state_folder


def all_folders() -> list[MachineFolder]:
    folders = []
    for note in home_folder(_PARENT).glob(f"*/{_NOTE}"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # The next sandbox rewrites it.
            stored = json.loads(note.read_bytes())
            if stored.pop("format") == _FORMAT:
                target, machine = Target.from_json(stored.pop("target")), Machine(**stored.pop("machine"))
                folders.append(MachineFolder(target, machine, **stored))
    return sorted(folders, key=lambda folder: (folder.workspace, folder.target.label, folder.path))


def has_been_synced(root: Path, target: Target) -> bool:
    folders = (each for each in all_folders() if (each.workspace, each.target) == (str(root), target))
    return any(usage.recall(each.state_folder) for each in folders)


def _digest(*texts: str) -> str:
    return hashlib.sha256(os.fsencode(ascii(texts))).hexdigest()[:16]
