"""Tells a cell that what it wrote outside the project will end with the sandbox."""

from __future__ import annotations

import os
import sys

_USUAL_FOLDERS = ("/data", "/media", "/mnt", "/opt", "/output", "/scratch", "/srv")


class OutsideWrites:
    """Looks at the home folder, the folders above the project and a few usual ones, by their times."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        folders = {os.path.expanduser("~"), *(each for each in _USUAL_FOLDERS if not os.path.ismount(each))}
        above = workspace
        while above != (above := os.path.dirname(above)):
            # Everybody expects /tmp to be emptied, but not that of `..`.
            if above != "/tmp" or above == os.path.dirname(workspace):
                folders.add(above)
        inside = os.path.join(workspace, "")
        self._seen = {each: _list(each) for each in folders if not os.path.join(each, "").startswith(inside)}

    def tell(self) -> None:
        """Name on stderr what has appeared since the last call."""
        new = []
        for folder, (changed, names) in self._seen.items():
            if changed and _changed(folder) != changed:
                self._seen[folder] = _list(folder)
                found = self._seen[folder][1] - names
                new += [os.path.join(folder, name) for name in found if not name.startswith((".", "tmp"))]
        if new:
            named = ", ".join(sorted(new)[:5]) + (f" and {len(new) - 5:,} more" if len(new) > 5 else "")
            print(
                f"Outside the project, and so lost when this sandbox ends: {named}. "
                f"Move what you need into {self._workspace}.",
                file=sys.stderr,
                flush=True,
            )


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
