"""Functions and methods, bound again to the live namespace, with the closure cells that they share."""

from __future__ import annotations

import builtins
import functools
import sys
import types
from typing import Any

from fabric_kernel.common.state.context import Context, Saving
from fabric_kernel.common.state.kinds import references
from fabric_kernel.common.state.kinds.code import global_names, reduce_code
from fabric_kernel.common.state.kinds.containers import new_tuple
from fabric_kernel.common.state.kinds.instances import add_attributes
from fabric_kernel.common.state.recipes import (
    Recipe,
    attribute,
    builder,
    call,
    optional,
    reducer,
    set_attribute,
)

NOT_IN_EVERY_PYTHON = {("argparse", "_identity")}


def annotations_of(owner: Any) -> dict[str, Any]:
    """A function's or a class's own annotations, even those that Python 3.14 can't evaluate yet."""
    if sys.version_info >= (3, 14):
        import annotationlib

        try:
            return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
        except Exception:
            return annotationlib.get_annotations(owner, format=annotationlib.Format.STRING)
    found = vars(owner).get("__annotations__") if isinstance(owner, type) else owner.__annotations__
    return found if isinstance(found, dict) else {}


@builder
def set_annotations(owner: Any, *names_and_values: Any) -> None:
    annotations = dict(zip(names_and_values[::2], names_and_values[1::2], strict=True))
    (type.__setattr__ if isinstance(owner, type) else setattr)(owner, "__annotations__", annotations)


def annotation_steps(owner: Any) -> list[Any]:
    parts = [part for name, hint in annotations_of(owner).items() for part in (name, Recipe(optional, hint))]
    return [(set_annotations, *parts)] if parts else []


@builder
def new_cell() -> types.CellType:
    return types.CellType()


@reducer("builtins.cell")
def _cell(saving: Saving, cell: types.CellType) -> Recipe:
    try:
        return Recipe(new_cell, steps=[(set_attribute, "cell_contents", cell.cell_contents)])
    except ValueError:
        return Recipe(new_cell)


@builder
def new_function(code: types.CodeType, names: dict[str, Any], *closure: Any) -> types.FunctionType:
    cells = dict(zip(closure[::2], closure[1::2], strict=True))
    # Versions differ in the hidden variables that a function closes over.
    ordered = tuple(cells[name] if name in cells else types.CellType() for name in code.co_freevars)
    names.setdefault("__builtins__", builtins)
    return types.FunctionType(code, names, None, None, ordered)


@builder
def describe_function(function: Any, name: str, qualified: str, module: Any, doc: Any) -> None:
    function.__name__, function.__qualname__ = name, qualified
    function.__module__, function.__doc__ = module, doc


@builder
def add_global(function: types.FunctionType, name: str, value: Any) -> None:
    function.__globals__[name] = value


def _globals(saving: Saving, function: types.FunctionType) -> tuple[Any, list[Any]]:
    names = function.__globals__
    if id(names) in saving.fixtures or id(names) in saving.variable_ids:
        return names, []
    module = sys.modules.get(names.get("__name__", ""))
    if getattr(module, "__dict__", None) is names:
        return Recipe(attribute, module, "__dict__"), []
    # A namespace of `exec` or `%run` may hold anything, so only what is used goes along.
    stand_in = saving.memo.setdefault(("globals", id(names)), {})
    used = [name for name in ("__name__", *global_names(function.__code__)) if name in names]
    return stand_in, [(add_global, name, names[name]) for name in used]


def is_from_notebook(context: Context, value: Any) -> bool:
    """Whether `value` is a function or a class that a cell defined, or wraps one."""
    for wrapped in ("__func__", "fget"):
        if type(value) in (types.MethodType, classmethod, staticmethod, property):
            value = getattr(value, wrapped, value)
    if type(value) is types.FunctionType:
        return value.__globals__ is context.shell.user_global_ns or value.__module__ == "__main__"
    return issubclass(type(value), type) and value.__module__ == "__main__"


@builder
def register_overloads(dispatcher: Any, overloads: dict[Any, Any]) -> None:
    for kind, function in overloads.items():
        dispatcher.register(kind, function)


@reducer("builtins.function")
def _function(saving: Saving, function: types.FunctionType) -> Recipe:
    if not is_from_notebook(saving, function) and references.name_of(function) not in NOT_IN_EVERY_PYTHON:
        if found := references.name_of(function):
            return references.by_name(saving, *found)
        if recipe := references.by_replaced_name(saving, function):
            return recipe
        home = function.__globals__.get("__name__", "")
        if references.is_importable(home) and (alias := references.name_in(home, function)):
            return references.by_name(saving, home, alias)
    if function.__globals__ is vars(functools) and "registry" in vars(function):
        overloads = (register_overloads, dict(vars(function)["registry"]))
        usual = vars(functools.singledispatch(len))
        added = [(add_attributes, *item) for item in vars(function).items() if item[0] not in usual]
        return Recipe(
            call, functools.singledispatch, vars(function)["__wrapped__"], steps=[overloads, *added]
        )
    code = function.__code__
    names, global_steps = _globals(saving, function)
    closure = [
        part
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        if name != "__classdict__"
        for part in (name, cell)
    ]
    steps: list[Any] = [
        (describe_function, function.__name__, function.__qualname__, function.__module__, function.__doc__)
    ]
    if function.__defaults__:
        steps.append((set_attribute, "__defaults__", Recipe(new_tuple, *function.__defaults__)))
    if function.__kwdefaults__:
        steps.append((set_attribute, "__kwdefaults__", function.__kwdefaults__))
    for name, value in vars(function).items():
        # A wrapper that calls the original has it in its closure too.
        if name != "__annotate__":
            steps.append((add_attributes, name, Recipe(optional, value) if name == "__wrapped__" else value))
    steps += global_steps + annotation_steps(function)
    return Recipe(new_function, reduce_code(saving, code, function.__globals__), names, *closure, steps=steps)


@builder
def bound_method(function: Any, owner: Any) -> types.MethodType:
    return types.MethodType(function, owner)


@reducer("builtins.method")
def _method(saving: Saving, method: types.MethodType) -> Recipe:
    owner, function = method.__self__, method.__func__
    name = getattr(function, "__name__", "")
    # A library's method may be defined elsewhere, or be a wrapper, in another version.
    for kind in (owner if isinstance(owner, type) else type(owner)).__mro__:
        if name in vars(kind):
            found = vars(kind)[name]
            if getattr(found, "__func__", found) is function and references.name_of(kind):
                if is_from_notebook(saving, function):
                    break
                return Recipe(method_by_name, kind, name, owner)
            break
    return Recipe(bound_method, function, owner)


@builder
def method_by_name(kind: type, name: str, owner: Any) -> Any:
    function = getattr(kind, name)
    return types.MethodType(getattr(function, "__func__", function), owner)
