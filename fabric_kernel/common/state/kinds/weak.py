"""Weak references, which come back pointing at the copy of their target."""

from __future__ import annotations

import weakref
from itertools import compress
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds.containers import listed
from fabric_kernel.common.state.kinds.functions import is_from_notebook
from fabric_kernel.common.state.recipes import (
    Items,
    Recipe,
    builder,
    call,
    reducer,
)


@builder
def dead_reference() -> Any:
    return weakref.ref(set())


@builder
def dead_proxy() -> Any:
    return weakref.proxy(set())


@reducer("weakref.ReferenceType", "builtins.weakref", "weakref.WeakMethod")
def _weak_reference(saving: Saving, reference: Any) -> Recipe:
    target = reference()
    if target is None:
        return Recipe(dead_reference)
    if type(reference) is weakref.WeakMethod:
        return Recipe(call, weakref.WeakMethod, target)
    # A library's callback keeps the books of a container, which is rebuilt in its own way.
    callback = reference.__callback__
    return Recipe(call, weakref.ref, target, callback if is_from_notebook(saving, callback) else None)


@reducer("weakref.ProxyType", "weakref.CallableProxyType", "builtins.weakproxy", "builtins.weakcallableproxy")
def _weak_proxy(saving: Saving, proxy: Any) -> Recipe:
    try:
        return Recipe(call, weakref.proxy, proxy.__repr__.__self__)
    except ReferenceError:
        return Recipe(dead_proxy)


@reducer("weakref.WeakValueDictionary", "weakref.WeakKeyDictionary")
def _weak_mapping(saving: Saving, mapping: Any) -> Recipe:
    # Its own `items` fails if a thread adds one meanwhile.
    keys, values = listed(mapping.data.keys(), mapping.data.values())
    references = keys if isinstance(mapping, weakref.WeakKeyDictionary) else values
    references[:] = [reference() for reference in references]
    alive = [each is not None for each in references]
    columns = list(compress(keys, alive)), list(compress(values, alive))
    return Recipe(call, type(mapping), steps=[Items("setitem", columns)])
