"""Tells a cell that what it wrote outside the project will end with the sandbox."""

from __future__ import annotations

import itertools
import os
import pathlib
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

from fabric_kernel.common.files.stamps import walk

_USUAL_FOLDERS = ("/data", "/media", "/mnt", "/opt", "/output", "/scratch", "/srv")
_TEMPORARY = ("/tmp", "/var/tmp")
_PATH = re.compile(r"""(?<![\w/.:~-])(?:~|\.\.|/[\w.-]+)(?:/[^\s/"'`;|&<>(){}$,]+)+""")
# In /tmp and hidden folders, what programs keep for themselves and can make again.
_NOT_WORK = re.compile(
    r"cache|(?<![a-z])(locks?|scratch|temp)(?![a-z])|_history$|"
    r"^(\.?tmp|pymp-|pip-|uv-|\.?fabric-|ipykernel|matplotlib-|joblib_|torchinductor|hsperfdata)|"
    r"^\.(config|local|ipython|jupyter|matplotlib|nv|triton|npm|conda|cargo|rustup|pyenv)$",
    re.IGNORECASE,
)
_MAX_PATHS, _MAX_FOLDERS, _MAX_ENTRIES = 50, 100, 1000
_CLOCK_TICK = 10**7


class OutsideWrites:
    """Looks at the paths that a cell or its variables name, and in the folders where programs write."""

    def __init__(self, workspace: str, own: tuple[str, ...] = ()) -> None:
        """The `own` folders are Fabric's, such as its cache of variables."""
        self._workspace, self._code, self._began = workspace, "", 0
        self._namespace: dict[str, Any] = {}
        self._skipped = {workspace, *filter(None, own)}
        self._told: set[str] = set()
        usual = (each for each in _USUAL_FOLDERS if not os.path.ismount(each))
        above = (str(each) for each in pathlib.Path(workspace).parents if str(each) not in _TEMPORARY)
        beside = os.path.dirname(workspace)
        self._seen = {folder: _list(folder) for folder in {*usual, *above, beside} - self._skipped}
        self._watch([os.path.expanduser("~"), os.environ.get("TMPDIR") or "/tmp"])

    def expect(self, code: str, namespace: dict[str, Any]) -> None:
        self._code, self._namespace, self._began = code[:100_000], namespace, time.time_ns() - _CLOCK_TICK

    def tell(self) -> None:
        """Name on stderr what has appeared since the last call."""
        new = {path for path in self._named_paths() if self._was_written(path)}
        new |= {path for path in self._new_entries() if not _is_among(path, new | self._told)}
        new = {path for path in new if not _is_among(os.path.dirname(path), new) and path not in self._told}
        self._told |= new
        if new:
            named = ", ".join(sorted(new)[:5]) + (f" and {len(new) - 5:,} more" if len(new) > 5 else "")
            print(
                f"Outside the project, and so lost when this sandbox ends: {named}. "
                f"Move what you need into {self._workspace}.",
                file=sys.stderr,
                flush=True,
            )

    def _watch(self, folders: list[str]) -> None:
        """These and the folders in them, the shallowest first."""
        for folder in folders:
            is_skipped = _is_among(folder, self._skipped) or os.path.islink(folder)
            if len(self._seen) < _MAX_FOLDERS and not is_skipped and os.access(folder, os.W_OK):
                self._seen[folder] = _list(folder)
                names = itertools.islice(self._seen[folder][1], _MAX_ENTRIES)
                inside = filter(_may_be_work, (os.path.join(folder, name) for name in names))
                folders += [path for path in inside if os.path.isdir(path) and not os.path.ismount(path)]

    def _new_entries(self) -> Iterator[str]:
        for folder, (changed, names) in list(self._seen.items()):
            if changed and _changed(folder) != changed:
                self._seen[folder] = _list(folder)
                for name in self._seen[folder][1] - names:
                    if not _may_be_work(path := os.path.join(folder, name)) or path in self._skipped:
                        continue
                    if _holds_work(path):
                        yield path
                    elif os.path.isdir(path):
                        self._watch([path])

    def _named_paths(self) -> set[str]:
        """What the cell names counts even if it looks temporary."""
        paths = set(_PATH.findall(self._code)[:_MAX_PATHS]) if "/" in self._code else set()
        for folder in (each for each in _TEMPORARY if each in self._code):
            paths.update(f"{folder}/{name}" for name in _list(folder)[1] if name in self._code)
        values = map(self._namespace.get, set(re.findall(r"\w+", self._code)))
        texts = (str(each) for each in values if type(each) in (str, pathlib.PosixPath))
        return paths.union(itertools.islice((text for text in texts if text[:1] == "/"), _MAX_PATHS))

    def _was_written(self, path: str) -> bool:
        try:
            real = os.path.realpath(os.path.expanduser(path[:4096]))
            status, workspace = os.stat(real), os.path.realpath(self._workspace)
        except (OSError, ValueError):
            return False
        if status.st_mtime_ns < self._began or f"{real}/".startswith(f"{workspace}/"):
            return False
        # Any other disk is one that the user has mounted, or the system's own, such as /proc.
        ending = ("/", os.path.expanduser("~"), *_TEMPORARY)
        disks = {os.stat(each).st_dev for each in ending if os.path.exists(each)}
        folder = real if os.path.isdir(real) else os.path.dirname(real)
        return real not in ending and os.stat(folder).st_dev in disks and _holds_work(real)


def _is_among(path: str, tops: set[str]) -> bool:
    """Whether it is one of `tops`, or in one."""
    return any(f"{path}/".startswith(f"{os.path.expanduser(top)}/") for top in tops)


def _may_be_work(path: str) -> bool:
    name = os.path.basename(path)
    is_out_of_sight = "/." in path or path.startswith(tuple(f"{each}/" for each in _TEMPORARY))
    return name != "__pycache__" and not (is_out_of_sight and _NOT_WORK.search(name))


def _holds_work(path: str) -> bool:
    """Whether it is a file, or a folder with a file in it."""
    inside = walk(path, lambda entry, _: _may_be_work(f"{path}/{entry}"))
    return os.path.isfile(path) or any(stamp.is_file for _, stamp in itertools.islice(inside, _MAX_ENTRIES))


def _changed(folder: str) -> tuple[int, int] | None:
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _list(folder: str) -> tuple[tuple[int, int] | None, set[str]]:
    try:
        return _changed(folder), set(os.listdir(folder))
    except OSError:
        return None, set()
