"""What was done to files. Paths are relative to the workspace unless stated, and folders are left out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from fabric_kernel.agent.files.stamps import Stamp
from fabric_kernel.reporting import Reporter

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


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text[:200])


def name_some(paths: Iterable[str]) -> str:
    names = sorted(paths)
    more = f" and {len(names) - 4:,} more" if len(names) > 4 else ""
    return ", ".join(map(printable, names[:4])) + more


def skipped(problems: dict[str, str]) -> Skipped:
    return [{"name": path, "reason": printable(reason)} for path, reason in sorted(problems.items())]


class Notices:
    """Tells the user each thing about a file once, however often it comes up."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._told: set[tuple[str, str]] = set()

    def once(self, text: str) -> None:
        self.about([""], text, "")

    def about(self, paths: Iterable[str], before: str, after: str = ".") -> None:
        if new := [path for path in paths if (path, before + after) not in self._told]:
            self._told.update((path, before + after) for path in new)
            self._reporter.notice(before + name_some(new) + after)

    def problems(self, heading: str, problems: dict[str, str], advice: str = "") -> None:
        by_reason: dict[str, list[str]] = {}
        for path, reason in problems.items():
            by_reason.setdefault(reason, []).append(path)
        for reason, paths in list(by_reason.items())[:10]:
            self.about(paths, f"{heading}: ", f" ({printable(reason)}).{advice}")
