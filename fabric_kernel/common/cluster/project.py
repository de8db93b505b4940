"""Makes a worker's imports those of the notebook: the same folders, and modules as they are now."""

from __future__ import annotations

import contextlib
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from distributed import WorkerPlugin

from fabric_kernel.common.cluster.paths import redirect_paths
from fabric_kernel.common.layout import WORKSPACE_VARIABLE


def _inside(path: str, workspace: str) -> str | None:
    """Relative to the workspace. An environment that lies in it is no part of the project."""
    relative = os.path.relpath(os.path.realpath(path), os.path.realpath(workspace))
    return None if relative.split(os.sep)[0] == os.pardir or "site-packages" in relative else relative


class Folders(WorkerPlugin):
    """The notebook's current folder and import path, as far as they are in the project."""

    name = "fabric-folders"

    def __init__(self, workspace: str) -> None:
        self.workspace = os.path.realpath(workspace)
        self.current = _inside(os.curdir, workspace)
        self.imports = list(filter(None, (_inside(folder, workspace) for folder in sys.path)))

    def setup(self, worker: Any) -> None:
        workspace = os.environ[WORKSPACE_VARIABLE]
        if self.workspace != os.path.realpath(workspace):
            redirect_paths(self.workspace, workspace)
        if self.current:
            os.makedirs(current := os.path.join(workspace, self.current), exist_ok=True)
            os.chdir(current)
        folders = [os.path.normpath(os.path.join(workspace, folder)) for folder in self.imports]
        # As in IPython, the project comes after the standard library and before the packages.
        first = next((at for at, folder in enumerate(sys.path) if "site-packages" in folder), len(sys.path))
        sys.path[first:] = [*folders, *(folder for folder in sys.path[first:] if folder not in folders)]


class ProjectModules:
    """Notes each of the project's modules as it is imported, from now on."""

    def __init__(self, workspace: str) -> None:
        self._imported: dict[str, tuple[str, str, tuple[int, ...]]] = {}
        execute, folders = SourceFileLoader.exec_module, (workspace, os.path.realpath(workspace))

        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            path, name = str(loader.path), loader.name
            if path.startswith(folders) and _inside(path, workspace) and not name.startswith("fabric_kernel"):
                self._imported[name] = (path, getattr(module.__spec__, "cached", None) or "", _version(path))
            execute(loader, module)

        SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign, assignment]

    def forget_if_edited(self) -> None:
        """All of them, since one may hold what it imported from another. Running tasks keep the old code."""
        imported = self._imported.copy()
        if edited := [bytecode for path, bytecode, version in imported.values() if _version(path) != version]:
            for bytecode in edited:
                # Python trusts bytecode whose source has the same size and second.
                with contextlib.suppress(OSError):
                    os.unlink(bytecode)
            for name in imported:
                del self._imported[name]
                sys.modules.pop(name, None)
                parent, _, child = name.rpartition(".")
                if parent in sys.modules and parent not in imported:  # A package without __init__.py.
                    vars(sys.modules[parent]).pop(child, None)


def _version(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns
