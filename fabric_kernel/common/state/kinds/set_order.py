"""Keeps the order in which a set iterates, so that `enumerate(labels)` numbers them alike after a move.

The order follows from the set's history of insertions, growth and removals, which its members don't tell.
So a save notes each member's slot in CPython's hash table, and a load puts it in that slot.
"""

from __future__ import annotations

import array
import ctypes
import functools
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, takewhile
from operator import ne
from typing import Any

from fabric_kernel.common.state.recipes import builder

_WORD = ctypes.sizeof(ctypes.c_ssize_t)
_HEAD = object.__basicsize__
_SMALL_TABLE = 8
_LINEAR_PROBES = 9
HAS_KNOWN_LAYOUT = (
    sys.implementation.name == "cpython"
    and sys.version_info < (3, 15)
    and _WORD == 8
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
SETS = frozenset({set, frozenset})
Layout = tuple[int, int, bool, bytes]
"""A checksum of the hashes, the table's size, whether any were removed, and the slot after each member."""


def describe(items: Any) -> tuple[list[Any], Layout | None]:
    """The members in order, and their layout. It is None if no other process would hash them alike."""
    base: Any = set if isinstance(items, set) else frozenset
    members = list(base.__iter__(items))
    return members, _layout(items, base.__iter__(items), members) if _can_be_arranged(members) else None


def _can_be_arranged(members: Iterable[Any]) -> bool:
    by_address: Any = object.__hash__
    kinds = set(map(type, members)) - {type(None)}
    return HAS_KNOWN_LAYOUT and not any(kind.__hash__ is by_address for kind in kinds)


def _layout(items: Any, iterator: Iterator[Any], members: list[Any]) -> Layout | None:
    words, header = _memory(), (id(items) + _HEAD) // _WORD - 1
    position = (id(iterator) + _HEAD) // _WORD + 1
    ends = array.array("I", [words[position] for _ in iterator])
    size = words[header + 2] + 1
    if len(ends) != len(members) or (ends and ends[-1] > size):
        return None  # Another thread is changing it.
    return hash(tuple(members)), size, words[header] != words[header + 1], ends.tobytes()


@functools.cache
def _memory() -> memoryview:
    """All of the process's memory from its second word on, since no buffer may start at address 0."""
    return memoryview((ctypes.c_char * (1 << 57)).from_address(_WORD)).cast("B").cast("q")


def arrange(
    target: Any, members: list[Any], checksum: int, size: int, had_removals: bool, ends: bytes
) -> None:
    """Gives a set that is still being loaded the saved layout, unless its members hash differently here."""
    base: Any = set if isinstance(target, set) else frozenset
    present = list(base.__iter__(target))
    if not HAS_KNOWN_LAYOUT or len(present) != len(members) or hash(tuple(members)) != checksum:
        return
    # The table holds one reference to each member, so it must go on pointing at those very objects.
    if sum(map(id, members)) != sum(map(id, present)):
        members = list(map(dict(zip(present, present, strict=True)).get, members))
        if set(map(id, members)) != set(map(id, present)):
            return
    # Each slot is a member's address, then its hash. The first two words are spare, as `ends` count from 1.
    table, slots = array.array("q", [0, 0]) * (size + 1), array.array("I", ends)
    for member, end in zip(members, slots, strict=True):
        table[2 * end] = id(member)
        table[2 * end + 1] = hash(member)
    filled = len(members)
    for end in slots if had_removals else ():
        # A lookup stops at an empty slot. Those on the way to a member held one that was removed.
        for probe in takewhile((end - 1).__ne__, _probes(table[2 * end + 1], size - 1)):
            if not table[2 * probe + 2]:
                table[2 * probe + 2], table[2 * probe + 3], filled = _removed_mark(), -1, filled + 1
    if filled < size:
        _replace_table(target, memoryview(table)[2:], size, filled)


class Arranged:
    """Pickles as `value`, whose load also arranges those of `sets` that pickle would put in another order."""

    def __init__(self, value: Any, sets: list[Any]) -> None:
        reordered = list(compress(sets, map(ne, map(list, sets), map(list, map(set, map(iter, sets))))))
        if not _can_be_arranged(chain.from_iterable(reordered)):
            reordered = list(filter(_can_be_arranged, reordered))
        self.value = value
        self.layouts = [
            (items, members, *layout)
            for items, members in zip(reordered, map(list, reordered), strict=True)
            if (layout := _layout(items, iter(items), members))
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return arrange_all, (self.value, self.layouts)


def arrange_all(value: Any, layouts: list[tuple[Any, ...]]) -> Any:
    for layout in layouts:
        arrange(*layout)
    return value


@builder
def set_arranger() -> Callable[..., Any]:
    return arrange_all


def _probes(code: int, mask: int) -> Iterator[int]:
    perturb = code % (1 << 64)
    slot = perturb & mask
    while True:
        yield from range(slot, slot + 1 + (_LINEAR_PROBES if slot + _LINEAR_PROBES <= mask else 0))
        perturb >>= 5
        slot = (slot * 5 + 1 + perturb) & mask


_Header = ctypes.c_ssize_t * 4  # Slots in use or once used, members, mask, and the table's address.
_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))


@functools.cache
def _removed_mark() -> int:
    probe = {0}
    probe.remove(0)
    return ctypes.c_ssize_t.from_address(_Header.from_address(id(probe) + _HEAD)[3]).value


def _replace_table(target: Any, table: memoryview, size: int, filled: int) -> None:
    header = _Header.from_address(id(target) + _HEAD)
    old, built_in = header[3], id(target) + _HEAD + 6 * _WORD
    if not (new := built_in if size == _SMALL_TABLE else _allocate(table.nbytes)):
        raise MemoryError
    _memory()[new // _WORD - 1 :][: len(table)] = table
    header[:] = [filled, header[1], size - 1, new]
    if old != built_in:
        _free(old)
