"""NumPy: memory is stored once, without a copy, and views of it come back as views."""

from __future__ import annotations

import array
import ctypes
import mmap
import sys
from collections.abc import Callable
from itertools import chain
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds.instances import (
    add_attributes,
    attribute_steps,
    new_instance,
)
from fabric_kernel.common.state.kinds.layouts import PICKLE_HOOKS
from fabric_kernel.common.state.kinds.memory import address_of
from fabric_kernel.common.state.recipes import Items, Recipe, builder, call, call_method, reducer
from fabric_kernel.common.state.storage import Data

_NOW_A_COPY = "a view comes back as a copy, and no longer writes to its array. Take it from the array again."


def _plain(values: Any) -> Any:
    numpy = sys.modules["numpy"]
    return values if type(values) is numpy.ndarray else numpy.ndarray.view(values, numpy.ndarray)


def _flat(values: Any) -> Any:
    return _plain(values).reshape(-1, order="A")


def _is_packed(values: Any) -> bool:
    return values.flags.c_contiguous or values.flags.f_contiguous


def _has_plain_memory(values: Any) -> bool:
    return values.dtype.kind == "O" or (values.dtype.kind != "T" and not values.dtype.hasobject)


def start_of(values: Any) -> int:
    # An array's first field. `__array_interface__` takes six times as long.
    return ctypes.c_size_t.from_address(id(values) + object.__basicsize__).value


def _owner(values: Any) -> Any:
    """The last array in the chain of bases, which holds the memory of all before it."""
    ndarray, owner, base = sys.modules["numpy"].ndarray, values, values.base
    while base is not None:
        if isinstance(base, ndarray):
            owner = base if _is_packed(base) else owner
        elif type(base).__name__ != "DummyArray":
            break
        base = base.base
    return owner


@builder
def new_array(loading: Loading, kind: Any, shape: Any, dtype: Any, order: str, data: Data | None) -> Any:
    import numpy

    values = numpy.ndarray.__new__(kind or numpy.ndarray, shape, dtype, order=order)
    if data is not None and values.nbytes:
        loading.fetcher.read_into(data, _flat(values).view("u1"))
        if values.dtype.kind == "U":
            warn_of_paths(loading, lambda old: numpy.char.startswith(_plain(values), old).any())
    return values


def warn_of_paths(loading: Loading, has_prefix: Callable[[str], Any]) -> None:
    for old in filter(has_prefix, loading.fetcher.old_folders):
        loading.notice(f"paths in an array or a column still begin with the old workspace, {old}.")


@builder
def array_view(kind: Any, owner: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    import numpy

    if not isinstance(owner, numpy.ndarray):
        return numpy.ndarray.__new__(kind or numpy.ndarray, shape, dtype, owner, offset, strides)
    if numpy.dtype(dtype).hasobject:
        view = numpy.lib.stride_tricks.as_strided(_flat(owner)[offset // owner.itemsize :], shape, strides)
    else:
        view = numpy.ndarray(shape, dtype, _flat(owner).view("u1"), offset, strides)
    return view.view(kind) if kind else view


def _described(dtype: Any) -> Any:
    return dtype.str if dtype.kind in "biufcmMSUO" and dtype.isbuiltin != 2 and not dtype.metadata else dtype


def _own_memory(saving: Saving, values: Any, kind: Any) -> Recipe:
    packed = _plain(values) if _is_packed(values) else _plain(values).copy()
    arguments = (
        kind,
        values.shape,
        _described(values.dtype),
        "C" if packed.flags.c_contiguous else "F",
    )
    if values.dtype.hasobject:
        return Recipe(new_array, *arguments, None, steps=[Items("array", (_flat(packed),))])
    if "torch" in sys.modules and packed is values and values.flags.writeable:
        saving.memo.setdefault(("memory", start_of(values), values.nbytes), values)
    return Recipe(new_array, *arguments, saving.store.put(_flat(packed).view("u1")) if values.nbytes else b"")


def _view(values: Any, kind: Any, owner: Any, owner_start: int) -> Recipe:
    offset = start_of(values) - owner_start
    return Recipe(array_view, kind, owner, values.shape, _described(values.dtype), offset, values.strides)


def _memory(saving: Saving, values: Any, kind: Any, owner: Any) -> Recipe:
    if not values.nbytes:
        return _own_memory(saving, values, kind)
    if owner is not values:
        # Someone who asks for a few rows doesn't want the table that they were cut from.
        is_wanted = saving.whole or id(owner) in saving.variable_ids or owner.nbytes <= 2 * values.nbytes
        if is_wanted and (values.dtype == owner.dtype or not owner.dtype.hasobject):
            return _view(values, kind, owner, start_of(owner))
        return _own_memory(saving, values, kind)
    lender = values.base.obj if isinstance(values.base, memoryview) else values.base
    if isinstance(lender, bytearray | mmap.mmap | array.array):
        return _view(values, kind, lender, address_of(lender))
    tensor = saving.memo.get(("memory", start_of(values), values.nbytes)) if "torch" in sys.modules else None
    if tensor is not None and type(tensor).__name__ == "UntypedStorage":
        return _view(values, kind, Recipe(array_of_storage, tensor), start_of(values))
    return _own_memory(saving, values, kind)


@builder
def array_of_storage(storage: Any) -> Any:
    import torch

    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


@reducer("numpy.ndarray", subclasses=True, pure=True)
def _array(saving: Saving, values: Any) -> Recipe | None:
    ndarray = sys.modules["numpy"].ndarray
    kind = None if type(values) is ndarray else type(values)
    if kind and any(PICKLE_HOOKS & vars(base).keys() for base in kind.__mro__[: kind.__mro__.index(ndarray)]):
        return None
    owner = _owner(values)
    if not _has_plain_memory(values):
        if owner is not values and id(owner) in saving.variable_ids:
            saving.notice(_NOW_A_COPY)
        return None
    if values.flags.writeable and not owner.flags.writeable and saving.whole:
        saving.notice("a writable view of a read-only array comes back read-only.")
    saving.modules.add("numpy")
    recipe = _memory(saving, values, kind, owner)
    if kind:
        recipe.steps += attribute_steps(saving, values)
    if not values.flags.writeable:
        recipe.steps.append((call_method, "setflags", False))
    return recipe


@reducer("numpy.void", subclasses=True)
def _row(saving: Saving, row: Any) -> None:
    if row.base is not None and id(_owner(row)) in saving.variable_ids:
        saving.notice(_NOW_A_COPY)


@reducer("numpy.MaskedArray")
def _masked(saving: Saving, values: Any) -> Recipe | None:
    if not _has_plain_memory(values):
        return None
    recipe = _memory(saving, values, type(values), _owner(values))
    recipe.steps += attribute_steps(saving, values)
    return recipe


@reducer("numpy.dtype", subclasses=True)
def _dtype(saving: Saving, dtype: Any) -> Recipe | None:
    if isinstance(text := _described(dtype), str):
        return Recipe(call, sys.modules["numpy"].dtype, text, keeps_identity=False)
    return None


@reducer("numpy.vectorize")
def _vectorized(saving: Saving, function: Any) -> Recipe:
    # `_ufunc` is a cache of things that can't be saved.
    names = vars(function) | {"_ufunc": {}}
    return Recipe(new_instance, type(function), steps=[(add_attributes, *chain(*names.items()))])


def small_array(shape: tuple[int, ...], dtype: Any, data: bytes) -> Any:
    return sys.modules["numpy"].ndarray(shape, dtype, data).copy()


@builder
def small_array_maker() -> Callable[..., Any]:
    return small_array


def small_array_arguments(saving: Saving, values: Any) -> tuple[Any, ...] | None:
    """What `small_array` needs, if the array owns plain, writable memory in C order."""
    dtype, flags = values.dtype, values.flags
    if not (flags.owndata and flags.carray and dtype.isbuiltin == 1 and dtype.kind in "biufc"):
        return None
    place = ("memory", start_of(values), values.nbytes) if "torch" in sys.modules else None
    if place and saving.memo.setdefault(place, values) is not values:
        return None  # A tensor that shares this memory came first.
    return values.shape, dtype, values.tobytes()
