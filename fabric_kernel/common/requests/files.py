"""The sandbox's half of sync, upload and download."""

from typing import Any

from fabric_kernel.common.requests.declarations import Request


@Request
def watch(*, name: str, rules: dict[str, Any]) -> None:
    """Report changes in the workspace until the host cancels."""


@Request
def link(*, links: list[tuple[str, str]]) -> None:
    """Make each path on the machine appear at a path in the workspace."""


@Request
def push(*, watch: str) -> None:
    """Take a stream of the host's edits, which the watch of that name does not report back."""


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
def names(*, path: str) -> list[str]:
    """The names in one folder, sorted."""
