"""Keeps a workspace file such as `csv.py` from standing in for a library that a save or a load imports."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from fabric_kernel.common.state.session import Session

LIBRARIES = sys.stdlib_module_names | {
    *("duckdb", "ipywidgets", "matplotlib", "matplotlib_inline", "numpy"),
    *("pandas", "polars", "pyarrow", "sklearn", "torch"),
}


class Finder:
    def __init__(self, session: Session) -> None:
        self._session = session
        # The folder in which the notebook found each of the workspace's own modules.
        self.homes: dict[str, str] = {}

    def _is_the_users(self, entry: str) -> bool:
        session, folder = self._session, os.path.abspath(entry)
        if not os.path.isabs(entry) or folder in (session.workspace, session.real_workspace):
            return True
        return session.holds(folder) and entry not in session.first_path and "-packages" not in entry

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self.homes:
            return PathFinder.find_spec(name, [self.homes[name]])
        if name not in LIBRARIES:
            return None
        spec = PathFinder.find_spec(name, [entry for entry in sys.path if not self._is_the_users(str(entry))])
        if spec is None and (shadow := PathFinder.find_spec(name)) and shadow.origin:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return spec


@contextlib.contextmanager
def libraries_first(session: Session) -> Iterator[Finder]:
    finder = Finder(session)
    try:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
        yield finder
    finally:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
