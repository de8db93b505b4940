"""Exceptions, with their causes and tracebacks."""

from __future__ import annotations

import sys
import types
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds.code import local_filename, portable_filename
from fabric_kernel.common.state.kinds.instances import (
    attribute_steps,
    reduce_instance,
    set_slot,
)
from fabric_kernel.common.state.kinds.layouts import PICKLE_HOOKS, native_base
from fabric_kernel.common.state.recipes import (
    Recipe,
    builder,
    optional,
    reducer,
)


@builder
def new_exception(kind: Any, base: Any, *arguments: Any) -> Any:
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


@reducer("builtins.BaseException", subclasses=True, pure=True)
def _exception(saving: Saving, error: BaseException) -> Recipe:
    """Pickle would call the class with `args`, which few constructors take, and forget the cause."""
    kind = type(error)
    base = native_base(kind)
    written = kind.__mro__[: kind.__mro__.index(base)]
    if base.__module__ != "builtins" or any(PICKLE_HOOKS & vars(own).keys() for own in written):
        recipe = reduce_instance(saving, error)
    else:
        arguments = base.__reduce__(error)[1]
        if base.__name__ == "BaseExceptionGroup":
            arguments = base.message.__get__(error), list(base.exceptions.__get__(error))
        recipe = Recipe(new_exception, kind, base, *arguments, steps=attribute_steps(saving, error))
        for name in ("name", "path") if issubclass(base, ImportError | NameError | AttributeError) else ():
            if isinstance(getattr(error, name, None), str):
                recipe.steps.append((set_slot, name, getattr(error, name)))
    for name in ("__cause__", "__context__", "__traceback__"):
        if (link := getattr(error, name)) is not None:
            recipe.steps.append((set_slot, name, Recipe(optional, link)))
    recipe.steps.append((set_slot, "__suppress_context__", error.__suppress_context__))
    return recipe


@builder
def new_traceback(loading: Loading, *places: Any) -> types.TracebackType | None:
    """Has the files, functions and lines of the original, in frames without its variables."""
    traceback = None
    for filename, name, line in reversed(list(zip(places[::3], places[1::3], places[2::3], strict=True))):
        code = compile("here()", local_filename(loading, filename), "eval").replace(
            co_name=name, co_firstlineno=line
        )
        traceback = types.TracebackType(traceback, eval(code, {"here": sys._getframe}), -1, line)
    return traceback


@reducer("builtins.traceback")
def _traceback(saving: Saving, traceback: types.TracebackType | None) -> Recipe:
    places: list[Any] = []
    while traceback:
        code = traceback.tb_frame.f_code
        places += (portable_filename(code.co_filename), code.co_name, traceback.tb_lineno or 1)
        traceback = traceback.tb_next
    return Recipe(new_traceback, *places)
