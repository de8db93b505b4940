"""Memory maps, and views of another object's memory."""

from __future__ import annotations

import mmap
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.recipes import Recipe, Unmovable, builder, call, call_method, reducer
from fabric_kernel.common.state.regions import shared_file
from fabric_kernel.common.state.storage import Data


def address_of(buffer: Any) -> int:
    """Where the first item of a buffer is, even a read-only one."""
    import ctypes

    # Room for a Py_buffer, whose first field is the address.
    described = (ctypes.c_void_p * 16)()
    any_layout = 0x11C
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), described, any_layout)
    try:
        return described[0] or 0
    finally:
        ctypes.pythonapi.PyBuffer_Release(described)


@builder
def memory_view(
    owner: Any, start: int, size: int, code: str, shape: Any, step: int, is_readonly: bool
) -> Any:
    view: Any = memoryview(owner).cast("B")[start : start + size]
    view = view.cast(code, shape) if len(shape) != 1 else view.cast(code)[::step]
    return view.toreadonly() if is_readonly else view


@reducer("builtins.memoryview")
def _view(saving: Saving, view: memoryview) -> Recipe:
    assert view.strides is not None
    if not view.c_contiguous and view.ndim != 1:
        raise Unmovable("a memoryview with gaps in several dimensions")
    step = view.strides[0] // view.itemsize if view.ndim == 1 else 1
    size = view.nbytes if step == 1 else ((len(view) - 1) * abs(step) + 1) * view.itemsize
    start = address_of(view) - address_of(view.obj) - (size - view.itemsize if step < 0 else 0)
    return Recipe(memory_view, view.obj, start, size, view.format, view.shape, step, view.readonly)


@builder
def map_of_file(path: str, offset: int, size: int, is_writable: bool) -> mmap.mmap:
    with open(path, "r+b" if is_writable else "rb") as file:
        access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ
        return mmap.mmap(file.fileno(), size, access=access, offset=offset)


@builder
def map_of_memory(loading: Loading, size: int, content: Data) -> mmap.mmap:
    memory = mmap.mmap(-1, size)
    loading.fetcher.read_into(content, memory)
    return memory


@reducer("mmap.mmap")
def _map(saving: Saving, memory: mmap.mmap) -> Recipe:
    if memory.closed:
        return Recipe(call, mmap.mmap, -1, 1, steps=[(call_method, "close")])
    steps = [(call_method, "seek", memory.tell())]
    if not (file := shared_file(memory, address_of(memory))):
        return Recipe(map_of_memory, len(memory), saving.store.put(memory), steps=steps)
    with memoryview(memory) as view:
        if not view.readonly:
            # Only the first write after a flush changes the file's time, by which changes are found.
            memory.flush()
        return Recipe(map_of_file, *file, len(memory), not view.readonly, steps=steps)
