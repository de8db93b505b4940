"""Imports and registered reducers, which must be there before any variable loads."""

from __future__ import annotations

import copyreg
import importlib
import os
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds import references
from fabric_kernel.common.state.kinds.functions import is_from_notebook
from fabric_kernel.common.state.process.aspect import Aspect
from fabric_kernel.common.state.process.own_modules import local_modules
from fabric_kernel.common.state.recipes import explain
from fabric_kernel.common.state.session import user_reducers


def _capture_imports(saving: Saving) -> dict[str, Any]:
    names = [name for name in saving.facts.imports if references.is_importable(name)]
    saving.modules.update(names)
    homes = {module.__name__: _home(module) for module in local_modules(saving) if "." not in module.__name__}
    return {"modules": names, "facts": saving.facts.as_lists(), "homes": homes}


def _home(module: Any) -> str:
    """Where a module was found, to which the current folder and `sys.path` may no longer lead."""
    folder = os.path.dirname(module.__file__)
    return os.path.dirname(folder) if hasattr(module, "__path__") else folder


def _apply_imports(loading: Loading, imports: dict[str, Any]) -> None:
    loading.session.facts().add(imports["facts"])
    loading.homes.update(imports.get("homes", {}))
    for name in imports["modules"]:
        try:
            importlib.import_module(name)
        except Exception as error:
            loading.notice(f"{name} could not be imported ({explain(error)}).")


def _capture_reducers(saving: Saving) -> dict[str, Any]:
    entries = [(True, *entry) for entry in user_reducers.items()]
    entries += [
        (False, *entry) for entry in copyreg.dispatch_table.items() if is_from_notebook(saving, entry[1])
    ]
    return {f"{entry[1].__qualname__} {number}": entry for number, entry in enumerate(entries)}


def _apply_reducer(loading: Loading, part: tuple[str, Any]) -> None:
    is_fabrics, kind, function = part[1]
    (user_reducers if is_fabrics else copyreg.dispatch_table)[kind] = function


IMPORTS = Aspect("imports", _capture_imports, _apply_imports)
REDUCERS = Aspect("reducer", _capture_reducers, _apply_reducer, in_parts=True)
