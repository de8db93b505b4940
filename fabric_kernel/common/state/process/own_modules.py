"""The workspace's own modules, which the target imports afresh: what has changed in them since."""

from __future__ import annotations

import abc
import functools
import os
import re
import sys
import tokenize
import types
from typing import Any, NamedTuple

from fabric_kernel.common.state.bindings import declared_global
from fabric_kernel.common.state.context import Loading, Saving, silenced
from fabric_kernel.common.state.kinds import references
from fabric_kernel.common.state.kinds.code import nested_code
from fabric_kernel.common.state.process.aspect import Aspect
from fabric_kernel.common.state.recipes import ATOMS

ASSIGNED_ATTRIBUTE = re.compile(r"\.(\w+) *[-+*/|]?=(?!=)")
DATA_MODULES = ("builtins", "collections", "itertools", "numpy", "pandas", "random", "types")


class _LocalModules:
    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.names: list[str] = []


def local_modules(saving: Saving) -> list[Any]:
    local = saving.session.cache(_LocalModules)
    if len(local.seen) != len(sys.modules):
        for name in sorted(sys.modules.keys() - local.seen):
            if references.is_local_module(saving, sys.modules[name]) and not name.startswith("fabric_kernel"):
                local.names.append(name)
        local.seen = set(sys.modules)
    return [sys.modules[name] for name in dict.fromkeys(local.names) if references.is_importable(name)]


class _Source(NamedTuple):
    rebound: set[str]
    """The globals that its functions assign."""
    assigned: set[str]
    """The attributes that it assigns, of whatever object."""
    code: set[types.CodeType] | None


@functools.lru_cache(256)
def _read(path: str, modified: int, size: int) -> _Source:
    """`modified` and `size` tell the cache one version of a file from the next."""
    with tokenize.open(path) as file, silenced():
        text = file.read()
        code = set(nested_code(compile(text, path, "exec", dont_inherit=True)))
    return _Source(set(declared_global(text)), set(ASSIGNED_ATTRIBUTE.findall(text)), code)


def _source_of(module: Any) -> _Source:
    try:
        status = os.stat(module.__file__)
        return _read(module.__file__, status.st_mtime_ns, status.st_size)
    except (OSError, SyntaxError, ValueError):
        return _Source(set(), set(), None)


def _is_mutable_data(saving: Saving, value: Any) -> bool:
    kind = type(value)
    if kind in ATOMS or kind in (object, tuple, frozenset) or issubclass(kind, types.ModuleType):
        return False
    if id(value) in saving.variable_ids and not callable(value):
        return True
    if references.is_the_users(saving, kind):
        return not isinstance(value, type) and not hasattr(kind, "__get__")
    return not callable(value) and str(kind.__module__).partition(".")[0] in DATA_MODULES


def _definitions(module: Any) -> list[Any]:
    """Its functions, its plain classes and their methods."""
    own = [
        value
        for value in list(vars(module).values())
        if type(value) in (types.FunctionType, type, abc.ABCMeta) and value.__module__ == module.__name__
    ]
    members = [member for kind in own if isinstance(kind, type) for member in vars(kind).values()]
    return own + [member for member in members if type(member) is types.FunctionType]


def _changeable(saving: Saving, owner: Any, assigned: set[str]) -> dict[str, Any]:
    """What can change after an import. Constants are better worked out anew."""
    found = {}
    for name, value in list(vars(owner).items()):
        is_descriptor = isinstance(owner, type) and hasattr(type(value), "__get__")
        if name.startswith(("__", "_abc_")) or is_descriptor:
            continue
        if name in assigned or _is_mutable_data(saving, value):
            found[name] = value
    # A default may be one of the module's objects, of which the target gets a copy.
    if type(owner) is types.FunctionType:
        if any(_is_mutable_data(saving, value) for value in owner.__defaults__ or ()):
            found["__defaults__"] = owner.__defaults__
        if any(_is_mutable_data(saving, value) for value in (owner.__kwdefaults__ or {}).values()):
            found["__kwdefaults__"] = owner.__kwdefaults__
    return found


def _capture_module_data(saving: Saving) -> dict[str, Any]:
    data = {}
    for module in local_modules(saving):
        source, definitions = _source_of(module), _definitions(module)
        if source.code is not None and _is_stale(module, definitions, source.code):
            saving.notice(
                f"the module {module.__name__} was edited after its import; a move brings the edit in."
            )
            definitions = []  # The target's are not these.
        for name, value in _changeable(saving, module, source.rebound).items():
            data[f"{module.__name__}.{name}"] = (module, name, value)
        for owner in filter(references.name_of, definitions):
            for name, value in _changeable(saving, owner, source.assigned).items():
                data[f"{module.__name__}.{owner.__qualname__}.{name}"] = (owner, name, value)
    return data


def _apply_module_data(loading: Loading, part: tuple[str, Any]) -> None:
    owner, name, value = part[1]
    # A function that was reloaded since the snapshot may have other parameters.
    if name not in ("__defaults__", "__kwdefaults__") or len(getattr(owner, name) or ()) == len(value):
        setattr(owner, name, value)


def _is_stale(module: Any, definitions: list[Any], on_disk: set[types.CodeType]) -> bool:
    codes = (value.__code__ for value in definitions if type(value) is types.FunctionType)
    return any(code.co_filename == module.__file__ and code not in on_disk for code in codes)


ASPECTS = [
    Aspect(
        "module data",
        _capture_module_data,
        _apply_module_data,
        in_parts=True,
        loss="{part} is as its import leaves it, as {reason}.",
    ),
]
