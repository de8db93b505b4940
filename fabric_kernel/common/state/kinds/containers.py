"""Built-in containers, text and bytes."""

from __future__ import annotations

import collections
import contextlib
import gc
import pickle
import types
from collections.abc import Iterable
from itertools import islice
from operator import length_hint
from typing import Any

from fabric_kernel.common.state import unnoticed
from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds import set_order
from fabric_kernel.common.state.recipes import (
    ATOMS,
    Items,
    Recipe,
    Unmovable,
    are_constants,
    builder,
    call_method,
    reducer,
)
from fabric_kernel.common.state.storage import Data, Stream, size_of

SLICE = 64 * 1024


def listed(*columns: Iterable[Any]) -> tuple[list[Any], ...]:
    """A list of each. They are made within one call, so that no thread can change the container meanwhile."""
    return tuple(map(_listed_in_steps if unnoticed.is_required.get() else list, columns))


def _listed_in_steps(items: Iterable[Any]) -> list[Any]:
    """The steps let a signal in."""
    iterator = iter(items)
    result: list[Any] = [None] * length_hint(iterator)  # Growing it would touch five times the memory.
    start = 0
    while run := list(islice(iterator, SLICE)):
        result[start : (start := start + len(run))] = run
    del result[start:]
    return result


def pairs(how: str, mapping: Any) -> Items:
    return Items(how, listed(dict.keys(mapping), dict.values(mapping)), copied=True)


class Members(list[Any]):
    """What went into a set, in its saved order."""

    are_finished = True
    """Whether no code but ours has run since the set was made."""


@builder
def new_list() -> list[Any]:
    return []


@builder
def new_dict() -> dict[Any, Any]:
    return {}


@builder
def new_tuple(*items: Any) -> tuple[Any, ...]:
    return items


@builder
def frozen(loading: Loading, items: Any) -> Any:
    if not isinstance(items, set):
        return tuple(items)
    result = frozenset(items)
    if ("members", id(items)) in loading.memo:  # Some stored states put the frozenset itself in order.
        loading.memo["members", id(result)] = loading.memo.pop(("members", id(items)))

    def verify() -> None:
        if len(result) != len(items) or not all(map(result.__contains__, items)):
            raise Unmovable("it holds a frozenset whose members' hashes depend on a cycle through it")

    if ("hashed", id(items)) in loading.memo:
        loading.later(verify)
    return result


@reducer("builtins.list")
def _list(saving: Saving, value: list[Any]) -> Recipe:
    items = Items("list", listed(value), copied=True) if saving.running_thread else Items("list", (value,))
    return Recipe(new_list, steps=[items] if value else ())


@reducer("builtins.dict")
def _dict(saving: Saving, value: dict[Any, Any]) -> Recipe:
    return Recipe(new_dict, steps=[pairs("dict", value)] if value else ())


@reducer("builtins.tuple")
def _tuple(saving: Saving, value: tuple[Any, ...]) -> Recipe:
    if len(value) < 32:
        return Recipe(new_tuple, *value, keeps_identity=bool(value))
    return Recipe(frozen, Recipe(new_list, steps=[Items("list", (value,))]))


@builder
def fill(loading: Loading, target: Any, how: str, *items: Any) -> None:
    _fill(loading, target, how, items)


@builder
def fill_in_bulk(loading: Loading, target: Any, how: str, data: Data, *outside: Any) -> None:
    is_finished = all(each is set_order.arrange_all for each in outside)
    _fill(loading, target, how, loading.fetcher.unpickle(data, outside), is_finished)


@builder
def unpickled(loading: Loading, data: Data, *outside: Any) -> list[Any]:
    return loading.fetcher.unpickle(data, outside)


@builder
def fill_from(loading: Loading, target: Any, how: str, items: list[Any]) -> None:
    _fill(loading, target, how, items)
    items.clear()


def _fill(loading: Loading, target: Any, how: str, items: Any, is_finished: bool = False) -> None:
    """`is_finished` says that the items lead to nothing that is still being loaded."""
    if how == "list":
        list.extend(target, items)
    elif how == "append":
        for item in items:
            target.append(item)
    elif how == "array":
        start = loading.memo.get(("filled", id(target)), 0)
        flat = target.reshape(-1, order="A")
        if ATOMS.issuperset(map(type, items)):
            flat[start : start + len(items)] = list(items)
        else:
            for position, item in enumerate(items, start):
                flat[position] = item
        loading.memo["filled", id(target)] = start + len(items)
    elif how in ("set", "ordered set"):
        before = set.__len__(target)  # An attribute of a subclass may have added some as it loaded.
        _fill_hashed(loading, target, "set", items, items, is_finished)
        if how == "ordered set":
            members = loading.memo.setdefault(("members", id(target)), Members())
            members.are_finished &= before == len(members) and ("hashed", id(target)) not in loading.memo
            members += items
    else:
        _fill_hashed(loading, target, how, items[: len(items) // 2], items[len(items) // 2 :], is_finished)


def _insert(target: Any, how: str, keys: Any, values: Any) -> None:
    if how == "set":
        set.update(target, keys)
    elif how == "dict":
        dict.update(target, zip(keys, values, strict=True))
    else:
        put = collections.OrderedDict.__setitem__ if how == "ordered" else type(target).__setitem__
        for key, value in zip(keys, values, strict=True):
            put(target, key, value)


def _fill_hashed(loading: Loading, target: Any, how: str, keys: Any, values: Any, is_finished: bool) -> None:
    """In a cycle, a key may not have the attributes yet that its hash reads, so it is checked at the end."""
    slot = ("hashed", id(target))
    if slot not in loading.memo:
        if (is_finished and how in ("set", "dict")) or are_constants(keys):
            _insert(target, how, keys, values)
            return
        earlier = list(target) if isinstance(target, dict | set) else []
        loading.memo[slot] = earlier, list(target.values()) if isinstance(target, dict) else []
        loading.later(lambda: _rehash(target, how, *loading.memo.pop(slot)))
    loading.memo[slot][0].extend(keys)
    loading.memo[slot][1].extend(values)
    # A key's own `__hash__` may raise anything while it is half made. `_rehash` reports what still fails.
    with contextlib.suppress(Exception):
        _insert(target, how, keys, values)


def _rehash(target: Any, how: str, keys: list[Any], values: list[Any]) -> None:
    if not isinstance(target, dict | set):
        _insert(target, how, keys, values)
    elif len(target) != len(keys) or not all(map(target.__contains__, keys)):
        target.clear()
        _insert(target, how, keys, values)


@builder
def stored_bytes(loading: Loading, data: Data) -> bytes:
    return loading.fetcher.read(data)


@builder
def stored_bytearray(loading: Loading, data: Data) -> bytearray:
    buffer = bytearray(size_of(data))
    loading.fetcher.read_into(data, buffer)
    return buffer


@builder
def stored_text(loading: Loading, data: Data) -> str:
    text = loading.fetcher.read(data).decode(errors="surrogatepass")
    return loading.fetcher.rebase(text)


@reducer("builtins.bytes")
def _bytes(saving: Saving, value: bytes) -> Recipe:
    return Recipe(stored_bytes, saving.store.put(value))


@reducer("builtins.bytearray")
def _bytearray(saving: Saving, value: bytearray) -> Recipe:
    # A thread that resized it while it is being stored would get a BufferError.
    return Recipe(stored_bytearray, saving.store.put(bytes(value) if saving.running_thread else value))


@reducer("builtins.str")
def _text(saving: Saving, value: str) -> Recipe:
    stream = Stream(saving.store)
    for start in range(0, len(value), SLICE):
        stream.write(value[start : start + SLICE].encode(errors="surrogatepass"))
    return Recipe(stored_text, stream.finish())


@reducer("pickle.PickleBuffer")
def _buffer(saving: Saving, value: pickle.PickleBuffer) -> Recipe:
    view = value.raw()
    return Recipe(stored_bytes if view.readonly else stored_bytearray, saving.store.put(view))


@reducer(*(f"builtins.{kind}_{view}" for kind in ("dict", "odict") for view in ("keys", "values", "items")))
def _view(saving: Saving, value: Any) -> Recipe:
    mapping = next(held for held in gc.get_referents(value) if isinstance(held, dict))
    return Recipe(call_method, mapping, type(value).__name__.partition("_")[2])


@builder
def mapping_proxy(mapping: Any) -> Any:
    return types.MappingProxyType(mapping)


@reducer("builtins.mappingproxy")
def _proxy(saving: Saving, value: Any) -> Recipe:
    return Recipe(mapping_proxy, gc.get_referents(value)[0], keeps_identity=bool(value))
