"""What was done to files. Paths are relative to the workspace unless stated, and folders are left out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.workspace.notices import printable

if TYPE_CHECKING:
    from fabric_kernel.snapshots import FileEntry

Skipped = list[dict[str, str]]
"""Objects with `name` and `reason`."""


class Original(NamedTuple):
    path: str
    stamp: Stamp


class Transferred(NamedTuple):
    sandbox: Stamp
    host: Stamp | None = None
    """Of the same path in the host's folder, if that was the other end."""
    original: Original | None = None
    """The host's file, if that was somewhere else."""


Copied = dict[str, Transferred]
"""The paths of the sandbox's workspace that an upload or a download touched."""


@dataclass
class SyncReport:
    sent: list[str] = field(default_factory=list)
    received: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    skipped: Skipped = field(default_factory=list)
    only_there: Skipped = field(default_factory=list)
    """What exists only in the sandbox, and would be lost with its disk."""
    bytes: int = 0


@dataclass
class TransferReport:
    paths: list[str] = field(default_factory=list)
    """The files written at the destination: absolute, or relative if below the current folder."""
    skipped: Skipped = field(default_factory=list)
    bytes: int = 0


@dataclass
class CapturedFiles:
    entries: list[FileEntry] = field(default_factory=list)
    skipped: Skipped = field(default_factory=list)
    bytes_new: int = 0


@dataclass
class RestoredFiles:
    restored: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    skipped: Skipped = field(default_factory=list)


def skipped(problems: dict[str, str]) -> Skipped:
    return [{"name": path, "reason": printable(reason)} for path, reason in sorted(problems.items())]
