"""A project's lasting folder on this machine: telling it from a look-alike, and freeing it."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.files.removal import remove_tree
from fabric_kernel.common.files.rules import DRAFT_PREFIX
from fabric_kernel.common.files.stamps import parse_stamp, walk
from fabric_kernel.common.layout import Layout

_DISPOSABLE = ("__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache")
_MAX_NAMED = 20


def identify(layout: Layout) -> str:
    """Differs between folders that have the same path. Makes the folder again if it has been removed."""
    os.makedirs(layout.workspace, mode=0o700, exist_ok=True)
    return f"{_machine_id(layout.data)}-{os.stat(layout.workspace).st_ino}"


@functools.cache
def _machine_id(data_folder: str) -> str:
    """Kept as the target of a link, which needs no free block, and of which two agents make only one."""
    if not data_folder:
        return ""
    path = os.path.join(data_folder, "machine-id")
    try:
        with contextlib.suppress(FileExistsError):
            os.symlink(os.urandom(8).hex(), path)
        return os.readlink(path)
    except OSError:  # The file system has no links.
        return ""


def free(layout: Layout, folder: str, at_home: dict[str, Any], *, dry_run: bool) -> list[str]:
    """Remove `folder` if it holds only the versions in `at_home`. If not, name some of the others. Blocks."""
    if os.path.dirname(os.path.dirname(folder)) != layout.projects:
        raise AgentError(f"Fabric did not make {folder}. Remove it yourself.", "usage")
    only_here = []
    for path, stamp in walk(folder, _is_worth_keeping):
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


def _is_worth_keeping(path: str, is_folder: bool) -> bool:
    name = path.rpartition("/")[2]
    return name not in _DISPOSABLE and not name.startswith(DRAFT_PREFIX)


def _leads_out(folder: str, path: str, is_link: bool) -> bool:
    """As the links of `--link` do."""
    return is_link and not os.path.realpath(f"{folder}/{path}").startswith(os.path.realpath(folder) + "/")
