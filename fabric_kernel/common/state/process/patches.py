"""What cells planted in modules and classes that the target imports for itself."""

from __future__ import annotations

import sys
import types
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds import references
from fabric_kernel.common.state.kinds.classes import register_virtual, virtual_subclasses
from fabric_kernel.common.state.kinds.functions import is_from_notebook
from fabric_kernel.common.state.kinds.references import ABSENT
from fabric_kernel.common.state.process.aspect import Aspect

EXTENSIBLE = {
    "pandas": ("DataFrame", "Series", "Index"),
    "pandas.core.groupby": ("DataFrameGroupBy", "SeriesGroupBy", "GroupBy"),
    "polars": ("DataFrame", "LazyFrame", "Series", "Expr"),
}
PROGRESS_METHODS = tuple(
    f"progress_{name}" for name in ("apply", "map", "applymap", "aggregate", "transform")
)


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
    """Patches that no assignment names: those of `setattr` in a loop, and what extends a data frame."""
    found = []
    if "setattr(" in saving.facts.hints:
        owners = [value for value in saving.variables.values() if _is_shared_with_target(value)]
        modules = [owner for owner in owners if isinstance(owner, types.ModuleType)]
        owners += [held for module in modules for held in vars(module).values() if type(held) is type]
        for owner in filter(_is_shared_with_target, owners):
            found += [(owner, name) for name, held in vars(owner).items() if is_from_notebook(saving, held)]
    for module, paths in EXTENSIBLE.items():
        for path in paths if module in sys.modules else ():
            if isinstance(owner := references.look_up(sys.modules[module], path), type):
                found += [(owner, name) for name in _extensions_of(saving, owner)]
    return found


def _extensions_of(saving: Saving, owner: type) -> list[str]:
    """The notebook's accessors and namespaces, and the methods of `tqdm.pandas()`."""
    members = vars(owner)
    names = [name for name in PROGRESS_METHODS if name in members]
    for name in sorted(getattr(owner, "_accessors", ())):
        descriptor = members.get(name)
        if any(is_from_notebook(saving, getattr(descriptor, slot, None)) for slot in ("_accessor", "_ns")):
            names.append(name)
    return names


def _capture_patches(saving: Saving) -> dict[str, Any]:
    for name, first in saving.session.first_streams.items():
        if f"sys.{name}" in saving.facts.assigned and getattr(sys, name) is not first:
            saving.notice(f"the replacement of sys.{name} stays behind. Assign it again.")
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


ASPECTS = [
    Aspect("patch", _capture_patches, _apply_patch, in_parts=True),
    Aspect("started mocks", _capture_mocks, _apply_mocks, "unittest.mock"),
    Aspect("abstract classes", _capture_registrations, _apply_registrations),
]
