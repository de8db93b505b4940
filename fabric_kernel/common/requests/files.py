"""The sandbox's half of sync, upload and download."""

from typing import Any, Literal, TypedDict

from fabric_kernel.common.requests.declarations import Request

Cause = Literal["cell", "program", "other"]
"""What changed a path: this sandbox's cell or command, a program at work between cells, or nobody knows."""


FOUND_THERE = "the machine's folder had another file of that name before Fabric came"


class WatchOrder(TypedDict, total=False):
    cell: bool
    """A cell or a command begins, or has ended."""
    look: int
    """Report every change now, even of files that have not come to rest, then answer with this number."""
    scan: bool
    """That look reads the whole folder, and the files that are open."""


class Entry(TypedDict):
    name: str
    size: int
    modified: float
    is_dir: bool


class News(TypedDict, total=False):
    folder: str
    """Identifies the project's folder. All that it holds is listed next."""
    unlisted: Cause
    """What removed the paths that this listing lacks."""
    changes: list[tuple[str, Any, Cause]]
    """Paths with their stamps, or with None if they are gone."""
    looked: int


@Request
def watch(*, name: str, rules: dict[str, Any]) -> None:
    """Send `News` of the workspace, and obey each `WatchOrder`, until the host cancels."""


@Request
def link(*, links: list[tuple[str, str]], sent: dict[str, Any]) -> None:
    """Make each path on the machine appear in the workspace, in place of the files `sent` there earlier."""


@Request
def rename(*, watch: str, renames: list[tuple[str, str, str]]) -> dict[str, Any]:
    """Rename the files that have these SHA-256 digests. Gives the stamps of their old and new paths."""


@Request
def in_use(*, paths: list[str]) -> list[str]:
    """Those of these files that a process holds open for writing."""


@Request
def removed_on_purpose(*, paths: dict[str, Any]) -> list[str]:
    """Those of these paths whose versions, as the stamps give them, the sandbox's own code has removed."""


@Request
def free(*, folder: str, disk: str, at_home: dict[str, Any], dry_run: bool) -> list[str]:
    """Remove a project's folder if the host has all its files, as these stamps say. Else name the others."""


@Request
def push(*, watch: str, found_until: int) -> None:
    """Take a stream of the host's edits, which the watch of that name does not report back.

    A file that the host has never had, and that last changed by `found_until`, keeps its name.
    """


@Request
def pull(*, paths: dict[str, Any], steady_only: bool) -> None:
    """Send these files. `paths` gives the version of each that the host has, which is not sent again."""


@Request
def upload(*, destination: str | None, cwd: str | None, single: bool, file: bool) -> None:
    """Say where the files go (the folder, its path in the workspace, any new name), then take them."""


@Request
def download(*, source: str, cwd: str | None) -> None:
    """Say what `source` matches, then send it."""


@Request
def read(*, path: str) -> None:
    """Send one file's bytes."""


@Request
def write(*, path: str) -> None:
    """Replace one file, atomically, with the bytes that follow."""


@Request
def entries(*, path: str) -> list[Entry]:
    """What one folder holds, sorted by name."""
