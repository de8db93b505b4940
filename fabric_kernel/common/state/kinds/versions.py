"""The standard library's classes gain attributes, which an object from an older Python lacks."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import sys
import textwrap
import types
from typing import Any

from fabric_kernel.common.state.context import Loading
from fabric_kernel.common.state.recipes import builder


def standard_constructors(kind: type) -> list[Any]:
    return [
        vars(base)[name]
        for base in kind.__mro__
        for name in ("__init__", "reset")
        if type(vars(base).get(name)) is types.FunctionType
        and str(base.__module__).partition(".")[0] in sys.stdlib_module_names
    ]


@functools.cache
def _initial_values(constructor: Any) -> dict[str, Any]:
    """What it always sets to a literal, or to an argument that has a default."""
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(constructor))).body[0]
    except (OSError, SyntaxError):
        return {}
    parameters, values = inspect.signature(constructor).parameters, {}
    for statement in function.body:
        match statement:
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], ast.Constant(value)):
                values[name] = value
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], ast.List([]) | ast.Dict([]) as empty):
                values[name] = ast.literal_eval(empty)
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], ast.Name(given)) if given in parameters:
                if parameters[given].default is not inspect.Parameter.empty:
                    values[name] = parameters[given].default
    return values


@builder
def add_newer_attributes(loading: Loading, target: Any) -> None:
    for constructor in standard_constructors(type(target)) if loading.is_from_other_python else ():
        for name, value in _initial_values(constructor).items():
            if not hasattr(type(target), name):
                object.__getattribute__(target, "__dict__").setdefault(name, copy.copy(value))
