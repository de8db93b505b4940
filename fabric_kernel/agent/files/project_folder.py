"""A project's lasting folder on this machine: telling it from a look-alike, and freeing it."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from fabric_kernel.agent.git import is_mirror
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.files.removal import remove_tree
from fabric_kernel.common.files.rules import DRAFT_PREFIX
from fabric_kernel.common.files.stamps import parse_stamp, walk
from fabric_kernel.common.layout import Layout, data_folder_of, disk_id

_DISPOSABLE = ("__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache")
_MAX_NAMED = 20


def identify(layout: Layout) -> str:
    """Differs between folders that have the same path. Makes the folder again if it has been removed."""
    os.makedirs(layout.workspace, mode=0o700, exist_ok=True)
    return f"{disk_id(layout.data)}-{os.stat(layout.workspace).st_ino}"


def free(folder: str, disk: str, at_home: dict[str, Any], *, dry_run: bool) -> list[str]:
    """Remove `folder` if it holds only the versions in `at_home`. If not, name some of the others. Blocks."""
    if not os.path.isdir(folder):
        return []
    if disk_id(data_folder_of(folder)) != disk:
        raise AgentError("That target now leads to another disk.", "usage")
    has_mirror, only_here = is_mirror(os.path.join(folder, ".git")), []
    for path, stamp in walk(
        folder, lambda path, _: not (_is_disposable(path) or (has_mirror and path == ".git"))
    ):
        if stamp.is_folder:
            is_spare = not stamp.hides_content(path) and os.access(f"{folder}/{path}", os.R_OK | os.X_OK)
        else:
            is_spare = parse_stamp(at_home.get(path)) == stamp or _leads_out(folder, path, stamp.is_link)
        if not is_spare:
            only_here.append(path)
            if len(only_here) == _MAX_NAMED:
                break
    if not (only_here or dry_run):
        remove_tree(folder)
        with contextlib.suppress(OSError):  # Cells wrote beside the project, and that stays.
            os.rmdir(os.path.dirname(folder))
    return only_here


def _is_disposable(path: str) -> bool:
    name = path.rpartition("/")[2]
    return name in _DISPOSABLE or name.startswith(DRAFT_PREFIX)


def _leads_out(folder: str, path: str, is_link: bool) -> bool:
    """As the links of `--link` do."""
    return is_link and not os.path.realpath(f"{folder}/{path}").startswith(os.path.realpath(folder) + "/")
