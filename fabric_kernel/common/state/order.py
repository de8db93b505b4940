"""The order of variables: code that runs while an object loads must find the globals that it reads."""

from __future__ import annotations

import types
from typing import Any

from fabric_kernel.common.state.kinds.code import global_names
from fabric_kernel.common.state.kinds.layouts import PICKLE_HOOKS
from fabric_kernel.common.state.recipes import ATOMS


def _methods_run_by_loading(kind: type) -> list[Any]:
    members = vars(kind)
    if PICKLE_HOOKS.isdisjoint(members):
        return [
            members[name] for name in ("__hash__", "__eq__") if members.get("__hash__") and name in members
        ]
    return [
        members[name]
        for name in (*PICKLE_HOOKS, "__new__", "__init__", "__hash__", "__eq__")
        if name in members
    ]


def _read_while_loading(variables: dict[str, Any], classes: list[type]) -> set[str]:
    """Errs towards more: any name in a hook, or in a function or a method that a hook names."""
    names: set[str] = set()
    pending = [method for kind in classes for method in _methods_run_by_loading(kind)]
    while pending:
        function = pending.pop()
        if type(function) in (staticmethod, classmethod):
            function = function.__func__
        if type(function) is types.FunctionType:
            for name in set(global_names(function.__code__)) - names:
                names.add(name)
                pending += [variables.get(name), *(vars(kind).get(name) for kind in classes)]
    return names


def in_loading_order(variables: dict[str, Any]) -> dict[str, Any]:
    """Modules and constants, then definitions, then what their hooks read, then the rest."""
    classes = [value for value in variables.values() if issubclass(type(value), type)]
    early = _read_while_loading(variables, [kind for kind in classes if kind.__module__ == "__main__"])

    def rank(name: str) -> int:
        kind = type(variables[name])
        if kind is types.ModuleType or (type(kind) is type and kind in ATOMS):
            return 0
        if issubclass(kind, type | types.FunctionType):
            return 1
        return 2 if name in early and kind.__module__ != "__main__" else 3

    return {name: variables[name] for name in sorted(variables, key=rank)}
