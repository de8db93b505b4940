"""Finds out whether a machine's `--dir` is the project itself, as on a cluster's shared file system."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath

from fabric_kernel.common.files.rules import DRAFT_PREFIX
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.errors import NotFoundError, TransferError, UsageError
from fabric_kernel.link import Link


async def is_same_folder(root: Path, link: Link) -> bool:
    """Equal paths and inodes prove nothing between cloned machines, so it looks there for a new file."""
    probe = root / f"{DRAFT_PREFIX}{os.urandom(8).hex()}"
    try:
        probe.touch()
    except OSError:  # Sync can still send from a folder that is read-only or full.
        return False
    try:
        if await _exists(link, f"{link.workspace}/{probe.name}"):
            return True
        ours, theirs = PurePosixPath(root.as_posix()), PurePosixPath(link.workspace)
        if (ours in theirs.parents or theirs in ours.parents) and await _exists(link, probe.as_posix()):
            raise UsageError(
                f"--dir: {link.workspace} and the project, {root}, lie one within the other, so each would "
                "be copied into itself. Name the project's own folder, or one apart from it."
            )
        return False
    finally:
        probe.unlink(missing_ok=True)


async def _exists(link: Link, path: str) -> bool:
    try:
        await link.call(files_requests.read, path=path)
    except (NotFoundError, TransferError):
        return False
    return True
