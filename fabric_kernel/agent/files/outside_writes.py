"""Tells a cell that what it wrote outside the project will end with the sandbox."""

from __future__ import annotations

import os
import re
import sys
import time

_USUAL_FOLDERS = ("/data", "/media", "/mnt", "/opt", "/output", "/scratch", "/srv")
_TEMPORARY = ("/tmp", "/var/tmp")
_PATH = re.compile(r"""(?<![\w/.:~-])(?:~|\.\.|/[\w.-]+)(?:/[^\s/"'`;|&<>(){}$,]+)+""")
_MAX_PATHS = 50
_CLOCK_TICK = 10**7


class OutsideWrites:
    """Looks at the paths that a cell names, the home folder, those above the project and a few usual ones."""

    def __init__(self, workspace: str, own: tuple[str, ...] = ()) -> None:
        """What appears directly in the `own` folders is Fabric's, such as its cache of variables."""
        self._workspace, self._code, self._began = workspace, "", 0
        self._told: set[str] = set()
        folders = {os.path.expanduser("~"), *(each for each in _USUAL_FOLDERS if not os.path.ismount(each))}
        above = workspace
        while above != (above := os.path.dirname(above)):
            # Everybody expects /tmp to be emptied, but not that of `..`.
            if above != "/tmp" or above == os.path.dirname(workspace):
                folders.add(above)
        folders -= set(own)
        inside = os.path.join(workspace, "")
        self._seen = {each: _list(each) for each in folders if not os.path.join(each, "").startswith(inside)}

    def expect(self, code: str) -> None:
        self._code, self._began = code, time.time_ns() - _CLOCK_TICK

    def tell(self) -> None:
        """Name on stderr what has appeared since the last call."""
        new = {path for path in self._named_paths() if self._was_written(path)}
        for folder, (changed, names) in self._seen.items():
            if changed and _changed(folder) != changed:
                self._seen[folder] = _list(folder)
                found = self._seen[folder][1] - names
                new |= {os.path.join(folder, name) for name in found if not name.startswith((".", "tmp"))}
        new = {path for path in new - self._told if not any(path.startswith(f"{top}/") for top in new)}
        self._told |= new
        if new:
            named = ", ".join(sorted(new)[:5]) + (f" and {len(new) - 5:,} more" if len(new) > 5 else "")
            print(
                f"Outside the project, and so lost when this sandbox ends: {named}. "
                f"Move what you need into {self._workspace}.",
                file=sys.stderr,
                flush=True,
            )

    def _named_paths(self) -> set[str]:
        """Libraries leave much in /tmp and in hidden folders, so there only what the cell names counts."""
        if "/" not in self._code:
            return set()
        paths = set(_PATH.findall(self._code[:100_000])[:_MAX_PATHS])
        for folder in (each for each in _TEMPORARY if each in self._code):
            paths.update(f"{folder}/{name}" for name in _list(folder)[1] if name in self._code)
        return paths

    def _was_written(self, path: str) -> bool:
        try:
            real = os.path.realpath(os.path.expanduser(path))
            status, workspace = os.stat(real), os.path.realpath(self._workspace)
        except (OSError, ValueError):
            return False
        if status.st_mtime_ns < self._began or f"{real}/".startswith(f"{workspace}/"):
            return False
        # Any other disk is one that the user has mounted, or the system's own, such as /proc.
        ending = ("/", os.path.expanduser("~"), *_TEMPORARY)
        disks = {os.stat(each).st_dev for each in ending if os.path.exists(each)}
        folder = real if os.path.isdir(real) else os.path.dirname(real)
        return real not in ending and os.stat(folder).st_dev in disks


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
