"""Keeps the order in which a set iterates, so that `enumerate(labels)` numbers them alike after a move.

The order follows from the set's history of insertions, growth and removals, which its members don't tell.
So a save notes each member's slot in CPython's hash table, and a load puts it in that slot.
Most members of a long set need no note: added in order to a table of the old size, they find their slots.
"""

from __future__ import annotations

import array
import ctypes
import functools
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, compress, repeat, takewhile
from operator import add, and_, contains, floordiv, le, mul, ne, sub
from typing import Any

from fabric_kernel.common.state.recipes import builder

_WORD = ctypes.sizeof(ctypes.c_ssize_t)
_HEAD = object.__basicsize__
# A set's words after its head: its slots in use or once used, its members, its mask, its table's address.
_FILLED, _USED, _MASK, _TABLE = range(4)
_SLOT = 2 * _WORD
"""A member's address, then its hash."""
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


def describe(items: Any, *, may_split: bool = False) -> tuple[list[Any], Layout | None, list[Any]]:
    """The members that must be placed, their layout, and those that find their slots if added after them.

    The layout is None if no other process would hash them alike.
    """
    iterate: Any = set.__iter__ if isinstance(items, set) else frozenset.__iter__
    members, tables = _read([items], iterate) if HAS_KNOWN_LAYOUT else ([], [])
    if not members or not _can_be_arranged(_in_runs(members[0])):
        return list(chain.from_iterable(map(iterate, [items]))), None, []  # No thread can come between.
    if may_split and _removed_slot() not in tables[0]:
        return _split(members[0], tables[0])
    (layout,) = zip(*_layouts(members, tables), strict=True)
    return list(members[0]), layout, []


def _split(members: tuple[Any, ...], table: bytes) -> tuple[list[Any], Layout, list[Any]]:
    """An insertion tries the slots after its hash's own, unless they pass the table's end, and then jumps."""
    words, size = memoryview(table).cast("q"), len(table) // _SLOT
    addresses, hashes = (array.array("q", words[start::2].tobytes()) for start in (0, 1))
    slots = array.array("I", compress(range(size), addresses))
    distances = map(and_, map(sub, slots, compress(hashes, addresses)), repeat(size - 1))
    are_near = bytearray(map(le, distances, repeat(_LINEAR_PROBES)))
    are_near[:_LINEAR_PROBES] = are_near[-_LINEAR_PROBES:] = bytes(_LINEAR_PROBES)
    far = [found.start() for found in re.finditer(b"\0", are_near)]
    placed, ends = list(map(members.__getitem__, far)), map(add, map(slots.__getitem__, far), repeat(1))
    layout = hash(tuple(placed)), size, False, array.array("I", ends).tobytes()
    return placed, layout, list(compress(_in_runs(members), are_near))


def _in_runs(members: tuple[Any, ...]) -> Iterator[Any]:
    """They lie all over memory. A slice brings a run into the cache at once, and not one after the other."""
    return chain.from_iterable(members[start : start + 512] for start in range(0, len(members), 512))


def _can_be_arranged(members: Iterable[Any]) -> bool:
    by_address: Any = object.__hash__
    kinds = set(map(type, members)) - {type(None)}
    return HAS_KNOWN_LAYOUT and not any(kind.__hash__ is by_address for kind in kinds)


def _fields(objects: list[Any], number: int) -> Iterator[int]:
    """Where in `_memory()` each object has that word."""
    return map(floordiv, map(add, map(id, objects), repeat(_HEAD + (number - 1) * _WORD)), repeat(_WORD))


def _read(sets: list[Any], iterate: Callable[[Any], Any]) -> tuple[list[Any], ...]:
    """Each set's members, and a copy of each one's table."""
    addresses, masks = (map(_memory().__getitem__, _fields(sets, number)) for number in (_TABLE, _MASK))
    tables = map(_bytes_at, addresses, map(mul, map(add, masks, repeat(1)), repeat(_SLOT)))
    # Both run here, in C, so no thread can come between them. Slots from another moment would ruin a set.
    return tuple(map(list, [map(tuple, map(iterate, sets)), tables]))


def _layouts(members: list[Any], tables: list[bytes]) -> list[Iterable[Any]]:
    """A column for each part of a `Layout`."""
    sizes = [len(table) // _SLOT for table in tables]
    addresses = memoryview(b"".join(tables).replace(_removed_slot(), bytes(_SLOT))).cast("q")[::2]
    every_end = chain.from_iterable(map(range, repeat(1), map(add, sizes, repeat(1))))
    ends = array.array("I", compress(every_end, addresses)).tobytes()
    bounds = [0, *accumulate(map(mul, map(len, members), repeat(4)))]
    own_ends = map(ends.__getitem__, map(slice, bounds, bounds[1:]))
    return [map(hash, members), sizes, map(contains, tables, repeat(_removed_slot())), own_ends]


@functools.cache
def _memory() -> memoryview:
    """All of the process's memory from its second word on, since no buffer may start at address 0."""
    return memoryview((ctypes.c_char * (1 << 57)).from_address(_WORD)).cast("B").cast("q")


def arrange(target: Any, members: Sequence[Any], *layout: Any) -> None:
    """Gives a set that is still being loaded the saved layout, if it has those members or their equals."""
    base: Any = set if isinstance(target, set) else frozenset
    present = tuple(base.__iter__(target))
    own = dict(zip(present, present, strict=True))  # Pickle copies numbers.
    if len(own) == len(members) == len(present):
        members = tuple(map(own.pop, members, repeat(None)))
        if not own:
            arrange_own(target, members, *layout)


def arrange_own(
    target: Any, members: Sequence[Any], checksum: int, size: int, had_removals: bool, ends: bytes
) -> None:
    """`members` must be the very objects that went in, since the table holds one reference to each."""
    base: Any = set if isinstance(target, set) else frozenset
    if not HAS_KNOWN_LAYOUT or base.__len__(target) != len(members) or hash(tuple(members)) != checksum:
        return
    words, new, slots, filled = _memory(), _new_table(size), array.array("I", ends), len(members)
    before = new // _WORD - 3  # A slot early, as `ends` count from 1.
    for end, member in zip(slots, members, strict=True):
        words[before + 2 * end], words[before + 2 * end + 1] = id(member), hash(member)
    for end in slots if had_removals else ():
        if (code := words[before + 2 * end + 1]) % size == end - 1:
            continue
        # A lookup stops at an empty slot. Those on the way to a member held one that was removed.
        for probe in takewhile((end - 1).__ne__, _probes(code, size - 1)):
            if not words[slot := before + 2 * probe + 2]:
                words[slot], words[slot + 1], filled = _removed_mark(), -1, filled + 1
    if filled < size:
        _replace_table(target, new, size, filled)
    else:
        _free(new)


def copy_order(target: frozenset[Any], model: set[Any]) -> None:
    """Both must hold the very same objects."""
    if HAS_KNOWN_LAYOUT:
        filled, mask, table = (_memory()[next(_fields([model], each))] for each in (_FILLED, _MASK, _TABLE))
        new = _new_table(mask + 1)
        ctypes.memmove(new, table, (mask + 1) * _SLOT)
        _replace_table(target, new, mask + 1, filled)


class Arranged:
    """Pickles as `value`, whose load also arranges those of `sets` that pickle would put in another order."""

    def __init__(self, value: Any, sets: list[Any]) -> None:
        members = list(map(tuple, sets))
        wanted = list(map(ne, members, map(tuple, map(frozenset, members))))
        if not _can_be_arranged(chain.from_iterable(compress(members, wanted))):
            wanted = list(map(and_, wanted, map(_can_be_arranged, members)))
        self.value, self.layouts = value, []
        if sets := list(compress(sets, wanted)):
            members, tables = _read(sets, iter)
            self.layouts = list(zip(sets, members, *_layouts(members, tables), strict=True))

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


_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_size_t] * 2)(("PyMem_Calloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))
_bytes_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


@functools.cache
def _removed_mark() -> int:
    probe = {0}
    probe.remove(0)
    (table,) = _fields([probe], _TABLE)
    return _memory()[_memory()[table] // _WORD - 1]


@functools.cache
def _removed_slot() -> bytes:
    """These bytes can't span two slots, since no address begins or ends with the bytes of -1."""
    return array.array("q", [_removed_mark(), -1]).tobytes()


def _new_table(size: int) -> int:
    if not (address := _allocate(size, _SLOT)):
        raise MemoryError
    return address


def _replace_table(target: Any, new: int, size: int, filled: int) -> None:
    """Takes over the memory at `new`. A small table goes inside its set."""
    words, head, built_in = _memory(), (id(target) + _HEAD) // _WORD - 1, id(target) + _HEAD + 6 * _WORD
    old, used = words[head + _TABLE], words[head + _USED]
    if size == _SMALL_TABLE:
        words[head + 6 : head + 6 + 2 * size] = words[new // _WORD - 1 : new // _WORD - 1 + 2 * size]
        _free(new)
        new = built_in
    words[head : head + 4] = array.array("q", [filled, used, size - 1, new])
    if old != built_in:
        _free(old)
