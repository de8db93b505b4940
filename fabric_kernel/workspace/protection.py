"""The paths in a workspace that the host runs or obeys, which a sandbox must not change."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from pathlib import Path

import fabric_kernel
from fabric_kernel.common.files.rules import CONTROL_NAMES
from fabric_kernel.config.home import OWNER_FILE, fabric_home, private_folders

# Nested repositories are looked for while the sandbox starts, so the search must be brief.
_MAX_FOLDERS, _MAX_ENTRIES = 40, 300
_PARTS_OF_AN_ENVIRONMENT = ("bin", "Scripts", "lib", "lib64", "Lib", "include", "etc", "share", "pyvenv.cfg")


def host_code(root: Path) -> list[Path]:
    """The host's Python, Fabric itself where it is installed from a checkout, and its owner tag."""
    paths = [Path(fabric_kernel.__file__).resolve().parent, fabric_home() / OWNER_FILE]
    for prefix in {Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()}:
        paths += [prefix / name for name in _PARTS_OF_AN_ENVIRONMENT] if prefix == root else [prefix]
    return [path for path in paths if root in path.parents]


def protected(root: Path, folder: Path) -> list[Path]:
    """The paths to mount read-only. They are real paths: a mounted link would show whatever it leads to."""
    folders = [folder, *(parent for parent in folder.parents if parent.is_relative_to(root))]
    with contextlib.suppress(OSError), os.scandir(root) as entries:
        children = [
            e.path for e in itertools.islice(entries, _MAX_ENTRIES) if e.is_dir(follow_symlinks=False)
        ]
        folders += map(Path, children[:_MAX_FOLDERS])
    candidates = [f"{parent}/{name}" for parent in folders for name in CONTROL_NAMES]
    candidates += map(str, host_code(root))
    if (keys := root / ".env").is_file():  # A folder of that name is a virtual environment.
        candidates.append(str(keys))  # It tells the host which account to use, and at which address.
    real = {Path(path).resolve() for path in candidates if os.path.exists(path)}
    unseen = private_folders(root)
    return sorted(
        path
        for path in real
        if root in path.parents
        and real.isdisjoint(path.parents)
        and not any(map(path.is_relative_to, unseen))
    )
