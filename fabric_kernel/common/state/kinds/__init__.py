"""Chooses the recipe for an object. Each module here knows one family of types, and imports no library."""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds import (  # noqa: F401  (importing one registers its types)
    arrays,
    arrow,
    classes,
    concurrency,
    containers,
    csv_files,
    databases,
    duckdb_databases,
    exceptions,
    figures,
    files,
    frames,
    functions,
    http_clients,
    instances,
    layouts,
    memory,
    nans,
    omissions,
    science,
    sets,
    sql,
    standard,
    tensors,
    weak,
    widgets,
    wrappers,
)
from fabric_kernel.common.state.recipes import Recipe, kind_name, reducers
from fabric_kernel.common.state.session import user_reducers

Reducer = Callable[[Saving, Any], Recipe | None]


def _find_reducers(kind: type) -> list[Reducer]:
    for base in kind.__mro__:
        for registered, function in user_reducers.items():
            if registered is base:
                return [lambda saving, value: instances.from_reduction(saving, value, function(value))]  # noqa: B023
    found = []
    for base in kind.__mro__:
        reduce, for_subclasses = reducers.get(kind_name(base), (None, False))
        if reduce and (for_subclasses or base is kind):
            found.append(reduce)
    return found


def reducers_for(saving: Saving, kind: type) -> list[Reducer]:
    key = ("reducers", id(kind))
    if key not in saving.memo:
        saving.memo[key] = _find_reducers(kind), kind
    return saving.memo[key][0]


def recipe_for(saving: Saving, value: Any) -> Recipe:
    """Raises if the object can't be carried."""
    if fixture := saving.fixtures.get(id(value)):
        return fixture
    for reduce in reducers_for(saving, type(value)):
        if recipe := reduce(saving, value):
            return recipe
    return instances.reduce_instance(saving, value)


def is_ordinary(saving: Saving, kind: type) -> bool:
    """Whether pickle would treat instances as we do, running none of their code."""
    return (
        not reducers_for(saving, kind)
        and kind not in copyreg.dispatch_table
        and layouts.layout_of(saving, kind).is_ordinary
    )
