"""IPython imports from the notebook's folder, where a sandbox can write. Fabric's own imports must not."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from fabric_kernel.config.folders import without_workspace


class ImportGuard(threading.local):
    """An import finder that hides the workspace from the threads that are doing Fabric's work."""

    is_on = False

    def __init__(self, root: Path) -> None:
        self._root = root

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def remove(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def guard_this_thread(self) -> None:
        self.is_on = True

    @contextlib.contextmanager
    def switched(self, *, on: bool) -> Iterator[None]:
        was, self.is_on = self.is_on, on
        try:
            yield
        finally:
            self.is_on = was

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is not None or not self.is_on:
            return None
        spec = PathFinder.find_spec(name, without_workspace(sys.path, self._root))
        if spec is None and (planted := PathFinder.find_spec(name)) and planted.origin:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return spec
