"""Imports, what cells changed in modules, and the data of the workspace's own."""

from __future__ import annotations

import copyreg
import importlib
import linecache
import os
import sys
import types
from typing import Any

from fabric_kernel.agent.state.bindings import declared_global
from fabric_kernel.agent.state.cells import facts_of
from fabric_kernel.agent.state.context import Loading, Saving
from fabric_kernel.agent.state.kinds import references
from fabric_kernel.agent.state.kinds.classes import register_virtual, virtual_subclasses
from fabric_kernel.agent.state.kinds.functions import is_from_notebook
from fabric_kernel.agent.state.process.aspect import Aspect
from fabric_kernel.agent.state.recipes import ATOMS, explain
from fabric_kernel.agent.state.tracking import user_reducers

ABSENT = references.ABSENT


def _capture_imports(saving: Saving) -> dict[str, Any]:
    names = [name for name in saving.facts.imports if references.is_importable(name)]
    saving.modules.update(names)
    homes = {
        module.__name__: _home(module) for module in _local_modules(saving) if "." not in module.__name__
    }
    return {"modules": names, "facts": saving.facts.as_lists(), "homes": homes}


def _home(module: Any) -> str:
    """Where a module was found, to which the current folder and `sys.path` may no longer lead."""
    folder = os.path.dirname(module.__file__)
    return os.path.dirname(folder) if hasattr(module, "__path__") else folder


def _apply_imports(loading: Loading, imports: dict[str, Any]) -> None:
    facts_of(loading.session).add(imports["facts"])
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


def _is_shared_with_target(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return references.is_importable(value.__name__)
    return isinstance(value, type | types.FunctionType) and references.name_of(value) is not None


def _assigned(saving: Saving) -> list[tuple[Any, str]]:
    """`(owner, dotted path)` for each assignment that a cell made to something importable."""
    found = []
    for path in saving.facts.assigned:
        root, *middle, name = path.split(".")
        owner: Any = saving.variables.get(root, sys.modules.get(root))
        if not _is_shared_with_target(owner):
            continue
        while middle and _is_shared_with_target(inner := vars(owner).get(middle[0])):
            owner, middle = inner, middle[1:]
        is_fixture = (
            not middle and name != "argv" and name in references.PROCESS_FIXTURES.get(owner.__name__, ())
        )
        # pandas' options are an aspect of their own.
        if not is_fixture and middle[:1] != ["options"] and owner is not saving.shell.user_module:
            found.append((owner, ".".join([*middle, name])))
    return found


def _planted(saving: Saving) -> list[tuple[Any, str]]:
    """Patches that no assignment names: those of `setattr` in a loop, and pandas' accessors."""
    found = []
    if "setattr(" in saving.facts.hints:
        owners = [value for value in saving.variables.values() if _is_shared_with_target(value)]
        modules = [owner for owner in owners if isinstance(owner, types.ModuleType)]
        owners += [held for module in modules for held in vars(module).values() if type(held) is type]
        for owner in filter(_is_shared_with_target, owners):
            found += [(owner, name) for name, held in vars(owner).items() if is_from_notebook(saving, held)]
    for name in ("DataFrame", "Series", "Index") if "pandas" in sys.modules else ():
        owner = getattr(sys.modules["pandas"], name)
        for accessor in sorted(owner._accessors):
            if is_from_notebook(saving, getattr(vars(owner).get(accessor), "_accessor", None)):
                found.append((owner, accessor))
    return found


def _capture_patches(saving: Saving) -> dict[str, Any]:
    patches = {}
    for owner, path in _assigned(saving) + _planted(saving):
        value = references.look_up(owner, path) if "." in path else vars(owner).get(path, ABSENT)
        if value is sys.argv:
            value = list(value)
        if value is not ABSENT:
            patches[f"{owner.__name__}.{path}"] = (owner, path, value)
    return patches


def _apply_patch(loading: Loading, part: tuple[str, Any]) -> None:
    owner, path, value = part[1]
    middle, _, name = path.rpartition(".")
    holder = references.look_up(owner, middle) if middle else owner
    previous = getattr(holder, "__dict__", {}).get(name)
    if (
        callable(previous)
        and previous is not value
        and not is_from_notebook(loading, previous)
        and (found := references.name_of(previous))
    ):
        references.originals.setdefault(found, previous)
    setattr(holder, name, value)
    if hasattr(value, "_accessor") and hasattr(holder, "_accessors"):
        holder._accessors.add(name)


class _LocalModules:
    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.names: list[str] = []


def _local_modules(saving: Saving) -> list[Any]:
    local = saving.session.cache(_LocalModules)
    if len(local.seen) != len(sys.modules):
        for name in sorted(sys.modules.keys() - local.seen):
            if references.is_local_module(saving, sys.modules[name]) and not name.startswith("fabric_kernel"):
                local.names.append(name)
        local.seen = set(sys.modules)
    return [sys.modules[name] for name in dict.fromkeys(local.names) if references.is_importable(name)]


def _capture_module_data(saving: Saving) -> dict[str, Any]:
    """What can change in a module after its import. Constants are better worked out anew."""
    data = {}
    for module in _local_modules(saving):
        rebound = set(declared_global("".join(linecache.getlines(module.__file__))))
        for name, value in list(vars(module).items()):
            kind = type(value)
            home = sys.modules.get(kind.__module__)
            is_data = kind.__module__ in (
                "builtins",
                "collections",
                "numpy",
                "random",
            ) or references.is_local_module(saving, home)
            is_constant = (
                kind in ATOMS
                or kind in (object, tuple, frozenset)
                or callable(value)
                or kind is types.ModuleType
            )
            if not name.startswith("__") and (name in rebound or (is_data and not is_constant)):
                data[f"{module.__name__}.{name}"] = (module, name, value)
    return data


def _capture_registrations(saving: Saving) -> list[tuple[type, type]]:
    if ".register" not in saving.facts.hints:
        return []
    homes = [sys.modules[name] for name in ("collections.abc", "numbers") if name in sys.modules]
    kinds = [kind for home in homes for kind in vars(home).values() if isinstance(kind, type)]
    return [
        (kind, sub) for kind in kinds for sub in virtual_subclasses(kind) if is_from_notebook(saving, sub)
    ]


def _apply_registrations(loading: Loading, registrations: list[Any]) -> None:
    for kind, subclass in registrations:
        register_virtual(kind, subclass)


def _capture_mocks(saving: Saving) -> list[Any]:
    started = sys.modules["unittest.mock"]._patch._active_patches
    return [(patch, getattr(patch.target, patch.attribute)) for patch in started if hasattr(patch, "target")]


def _apply_mocks(loading: Loading, started: list[Any]) -> None:
    if loading.replace and "unittest.mock" in sys.modules:
        sys.modules["unittest.mock"].patch.stopall()
    for patch, value in started:
        setattr(patch.target, patch.attribute, value)
        patch.is_started = True
        patch._active_patches.append(patch)


IMPORTS = Aspect("imports", _capture_imports, _apply_imports)
REDUCERS = Aspect("reducer", _capture_reducers, _apply_reducer, in_parts=True)
ASPECTS = [
    Aspect(
        "module data",
        _capture_module_data,
        lambda loading, part: setattr(*part[1]),
        in_parts=True,
        loss="{part} is as its import leaves it, as {reason}.",
    ),
    Aspect("patch", _capture_patches, _apply_patch, in_parts=True),
    Aspect("started mocks", _capture_mocks, _apply_mocks, "unittest.mock"),
    Aspect("abstract classes", _capture_registrations, _apply_registrations),
]
