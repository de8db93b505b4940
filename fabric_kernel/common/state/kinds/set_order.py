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
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, compress, repeat, takewhile
from operator import add, and_, floordiv, itemgetter, mul, ne, setitem
from typing import Any

from fabric_kernel.common.state.recipes import builder

_WORD = ctypes.sizeof(ctypes.c_ssize_t)
_HEAD = object.__basicsize__
# A set's words after its head: its slots in use or once used, its members, its mask, its table's address.
_FILLED, _USED, _MASK, _TABLE = range(4)
_POSITION = 2
"""The word of a set's iterator."""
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
    iterate: Any = set.__iter__ if isinstance(items, set) else frozenset.__iter__
    if not _can_be_arranged(_members_of(items, iterate)):
        return list(_members_of(items, iterate)), None
    (described,) = _layouts([items], iterate)
    return list(described[1]), described[2:]


def _members_of(items: Any, iterate: Callable[[Any], Any]) -> Iterator[Any]:
    """A set's own iterator would fail if a thread changed the set before its first use."""
    return chain.from_iterable(map(iterate, [items]))


def _can_be_arranged(members: Iterable[Any]) -> bool:
    by_address: Any = object.__hash__
    kinds = set(map(type, members)) - {type(None)}
    return HAS_KNOWN_LAYOUT and not any(kind.__hash__ is by_address for kind in kinds)


def _fields(objects: list[Any], number: int) -> Iterator[int]:
    """Where in `_memory()` each object has that word."""
    return map(floordiv, map(add, map(id, objects), repeat(_HEAD + (number - 1) * _WORD)), repeat(_WORD))


def _layouts(sets: list[Any], iterate: Callable[[Any], Any]) -> list[Any]:
    """Each set, its members and its `Layout`."""
    read, slots = _memory().__getitem__, array.array("I")
    iterators: list[Any] = []
    # An iterator's position is read just after it has given each member.
    steps = chain.from_iterable(map(zip, map(repeat, _fields(iterators, _POSITION)), iterators))
    readings: list[Iterable[Any]] = [
        map(tuple, map(iterate, sets)),
        *(map(read, _fields(sets, number)) for number in (_FILLED, _USED, _MASK)),
        map(iterators.extend, [map(iterate, sets)]),
        map(slots.extend, [map(read, map(itemgetter(0), steps))]),
    ]
    # They all run here, in C, so no thread can come between them. Slots from another moment would ruin a set.
    members, filled, used, masks, *_ = map(list, readings)
    ends, bounds = slots.tobytes(), [0, *accumulate(map(mul, used, repeat(4)))]
    sizes, own_ends = map(add, masks, repeat(1)), map(ends.__getitem__, map(slice, bounds, bounds[1:]))
    return list(zip(sets, members, map(hash, members), sizes, map(ne, filled, used), own_ends, strict=True))


@functools.cache
def _memory() -> memoryview:
    """All of the process's memory from its second word on, since no buffer may start at address 0."""
    return memoryview((ctypes.c_char * (1 << 57)).from_address(_WORD)).cast("B").cast("q")


def arrange(target: Any, members: Sequence[Any], *layout: Any) -> None:
    """Gives a set that is still being loaded the saved layout, if it has those members or their equals."""
    present = list(set.__iter__(target) if isinstance(target, set) else frozenset.__iter__(target))
    own = set(map(id, present))
    if own != set(map(id, members)):  # Pickle copies numbers.
        members = list(map(dict(zip(present, present, strict=True)).get, members))
        if own != set(map(id, members)):
            return
    arrange_own(target, members, *layout)


def arrange_own(
    target: Any, members: Sequence[Any], checksum: int, size: int, had_removals: bool, ends: bytes
) -> None:
    """`members` must be the very objects that went in, since the table holds one reference to each."""
    base: Any = set if isinstance(target, set) else frozenset
    if not HAS_KNOWN_LAYOUT or base.__len__(target) != len(members) or hash(tuple(members)) != checksum:
        return
    # Each slot is a member's address, then its hash. The first two words are spare, as `ends` count from 1.
    table, slots = memoryview(array.array("q", [0, 0]) * (size + 1)), array.array("I", ends)
    put: Any = setitem
    any(map(put, repeat(table[::2]), slots, map(id, members)))
    any(map(put, repeat(table[1::2]), slots, map(hash, members)))
    filled = len(members)
    for end in slots if had_removals else ():
        # A lookup stops at an empty slot. Those on the way to a member held one that was removed.
        for probe in takewhile((end - 1).__ne__, _probes(table[2 * end + 1], size - 1)):
            if not table[2 * probe + 2]:
                table[2 * probe + 2], table[2 * probe + 3], filled = _removed_mark(), -1, filled + 1
    if filled < size:
        _replace_table(target, table[2:], size, filled)


class Arranged:
    """Pickles as `value`, whose load also arranges those of `sets` that pickle would put in another order."""

    def __init__(self, value: Any, sets: list[Any]) -> None:
        members = list(map(tuple, sets))
        wanted = list(map(ne, members, map(tuple, map(set, members))))
        if not _can_be_arranged(chain.from_iterable(compress(members, wanted))):
            wanted = list(map(and_, wanted, map(_can_be_arranged, members)))
        self.value, sets = value, list(compress(sets, wanted))
        self.layouts = _layouts(sets, iter) if sets else []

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


_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))


@functools.cache
def _removed_mark() -> int:
    probe = {0}
    probe.remove(0)
    (table,) = _fields([probe], _TABLE)
    return _memory()[_memory()[table] // _WORD - 1]


def _replace_table(target: Any, table: memoryview, size: int, filled: int) -> None:
    words, head, built_in = _memory(), (id(target) + _HEAD) // _WORD - 1, id(target) + _HEAD + 6 * _WORD
    new = old = words[head + _TABLE]
    if size != words[head + _MASK] + 1 and not (
        new := built_in if size == _SMALL_TABLE else _allocate(table.nbytes)
    ):
        raise MemoryError
    words[new // _WORD - 1 : new // _WORD - 1 + len(table)] = table
    words[head : head + 4] = array.array("q", [filled, words[head + _USED], size - 1, new])
    if old not in (new, built_in):
        _free(old)
