"""Lets a worker open the project's files by the absolute paths that they have in the notebook.

Dask's readers make every path absolute before a task gets it. Paths change only as they are used, so that
no value does.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import pkgutil
from collections.abc import Callable
from typing import Any

_TAKE_ONE_PATH = "open stat lstat access listdir scandir mkdir rmdir remove unlink chmod utime readlink"
_TAKE_TWO_PATHS = "rename replace link"


@functools.cache
def redirect_paths(theirs: str, ours: str) -> None:
    """From now on, what Python opens under the folder `theirs` is looked for under `ours`."""
    theirs, ours, lstat = os.path.join(theirs, ""), os.path.join(ours, ""), os.lstat

    def exists(path: str) -> bool:
        try:
            return bool(lstat(path))
        except (OSError, ValueError):
            return False

    def redirected(path: Any) -> Any:
        text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
        if not (isinstance(text, str) and f"{text}/".startswith(theirs)) or f"{text}/".startswith(ours):
            return path
        moved = ours + text[len(theirs) :]
        # On a shared disk, the notebook's folder has data that is not synced.
        return path if exists(text) and not exists(moved) else moved

    builtins.open = io.open = _Redirecting(io.open, redirected, 1)
    for count, names in enumerate((_TAKE_ONE_PATH, _TAKE_TWO_PATHS), 1):
        for name in names.split():
            setattr(os, name, _Redirecting(getattr(os, name), redirected, count))


class _Redirecting:
    """Like a built-in function, and unlike one in Python, it does not become a method in a class."""

    def __init__(self, function: Callable[..., Any], redirected: Callable[[Any], Any], paths: int) -> None:
        functools.update_wrapper(self, function)
        self._function, self._redirected, self._paths = function, redirected, paths
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if function in able:
                able.add(self)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        paths = map(self._redirected, arguments[: self._paths])
        return self._function(*paths, *arguments[self._paths :], **options)

    def __reduce__(self) -> tuple[Any, ...]:
        name = self._function.__name__
        return pkgutil.resolve_name, (f"{'io' if self is io.open else 'os'}:{name}",)
