"""Finds the `.fabric` file and the workspace from a notebook's folder, without reading any file."""

from __future__ import annotations

import os
import sys
from pathlib import Path

FILE_NAME = ".fabric"


def find_file(folder: Path) -> Path | None:
    """The nearest `.fabric` at or above `folder`. A folder of that name is skipped."""
    candidates = (parent / FILE_NAME for parent in (folder, *folder.parents))
    return next(filter(os.path.isfile, candidates), None)


def find_git_root(folder: Path) -> Path | None:
    # In a worktree or a submodule, `.git` is a file.
    return next((parent for parent in (folder, *folder.parents) if os.path.exists(parent / ".git")), None)


def find_root(folder: Path) -> Path:
    """The folder of the nearest `.fabric`, even a broken one, else the git root, else `folder`."""
    folder = folder.resolve()
    if file := find_file(folder):
        return file.parent
    return find_git_root(folder) or folder


def is_home_or_above(folder: Path) -> bool:
    """Whether `folder` is a root, the user's home or a folder that holds it."""
    return folder == folder.parent or Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(folder)


def drop_from_import_path(root: Path) -> None:
    """Take the workspace off `sys.path`, since a sandbox can write modules there."""
    sys.path[:] = without_workspace(sys.path, root)


def without_workspace(import_path: list[str], root: Path) -> list[str]:
    if is_home_or_above(root):
        return import_path
    own = [Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)]

    def is_writable(entry: Path) -> bool:
        return entry.is_relative_to(root) and not any(map(entry.is_relative_to, own))

    return [entry for entry in import_path if not is_writable(Path(entry).resolve())]
