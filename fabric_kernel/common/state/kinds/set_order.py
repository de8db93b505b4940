"""Keeps the order in which a set iterates, so that `enumerate(labels)` numbers them alike after a move.

The order follows from the set's history of insertions, growth and removals, which its members don't tell.
So a save notes which slots of CPython's hash table are taken, and a load puts the members in those.
"""

from __future__ import annotations

import array
import ctypes
import functools
import struct
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, compress, islice, repeat
from operator import add, and_, floordiv, mul, ne
from typing import Any

from fabric_kernel.common.state.recipes import builder

_WORD = ctypes.sizeof(ctypes.c_ssize_t)
# A set's words after its head: its slots in use or once used, its members, its mask, its table's address.
_FILLED, _USED, _MASK, _TABLE, _, _, _SMALL_TABLE = range(7)
_SMALL_MASK = 7
_SLOT = struct.Struct("qq")
"""An address, then a hash."""
_SLOTS_AT_ONCE = 4096
_EMPTY, _MEMBER, _REMOVED = range(3)
HAS_KNOWN_LAYOUT = (
    sys.implementation.name == "cpython"
    and sys.version_info < (3, 15)
    and _WORD == 8
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
SETS = frozenset({set, frozenset})
Layout = tuple[int, bytes]
"""A checksum of the table's hashes, and for each slot whether it is empty, a member's or a removed one's."""


def describe(items: Any) -> tuple[list[Any], Layout | None]:
    """The members in order, and their layout. It is None if no other process would hash them alike."""
    base: Any = set if isinstance(items, set) else frozenset
    members = list(base.__iter__(items))
    return members, next(zip(*_layouts([items]), strict=True)) if _can_be_arranged(members) else None


def _can_be_arranged(members: Iterable[Any]) -> bool:
    by_address: Any = object.__hash__
    kinds = set(map(type, members)) - {type(None)}
    return HAS_KNOWN_LAYOUT and not any(kind.__hash__ is by_address for kind in kinds)


@functools.cache
def _memory() -> memoryview:
    """All of the process's memory from its second word on, since no buffer may start at address 0."""
    return memoryview((ctypes.c_char * (1 << 57)).from_address(_WORD)).cast("B").cast("q")


def _tables(sets: list[Any]) -> list[bytes]:
    """They are found and copied in one call of C, so no thread frees one meanwhile."""
    read = _memory().__getitem__
    heads = list(map(floordiv, map(add, map(id, sets), repeat(object.__basicsize__ - _WORD)), repeat(_WORD)))

    def field(number: int) -> Iterator[Any]:
        return map(read, map(add, heads, repeat(number)))

    def starts(shift: int) -> Iterator[int]:
        return map(add, map(floordiv, field(_TABLE), repeat(_WORD)), repeat(shift - 1))

    ends = map(add, starts(2), map(mul, field(_MASK), repeat(2)))
    return list(map(bytes, map(read, map(slice, starts(0), ends))))


def _layouts(sets: list[Any]) -> tuple[Iterator[int], Iterator[bytes]]:
    tables = _tables(sets)
    words = array.array("q", b"".join(tables))
    slots = bytes(map({0: _EMPTY, _removed_mark(): _REMOVED}.get, words[::2], repeat(_MEMBER)))
    bounds = [0, *accumulate(map(floordiv, map(len, tables), repeat(2 * _WORD)))]
    spans = list(map(slice, bounds, bounds[1:]))
    return map(zlib.crc32, map(words[1::2].__getitem__, spans)), map(slots.__getitem__, spans)


class Arranged:
    """Pickles as `value`, whose load also arranges those of `sets` that pickle would put in another order."""

    def __init__(self, value: Any, sets: list[Any]) -> None:
        members = list(map(tuple, sets))
        wanted = list(map(ne, members, map(tuple, map(set, members))))
        if not _can_be_arranged(chain.from_iterable(compress(members, wanted))):
            wanted = list(map(and_, wanted, map(_can_be_arranged, members)))
        self.value, sets = value, list(compress(sets, wanted))
        self.layouts = (
            list(zip(sets, compress(members, wanted), *_layouts(sets), strict=True)) if sets else []
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return arrange_all, (self.value, self.layouts)


def arrange_all(value: Any, layouts: list[tuple[Any, Sequence[Any], int, bytes]]) -> Any:
    """Gives sets that are still being loaded their layouts, unless their members hash differently here."""
    fitting = [
        (target, own, checksum, slots)
        for target, members, checksum, slots in (layouts if HAS_KNOWN_LAYOUT else ())
        if slots.count(_MEMBER) == len(members) and (own := _own_members(target, members))
    ]
    if not fitting:
        return value
    targets, members, checksums, slots = zip(*fitting, strict=True)
    words = _table(b"".join(slots), chain.from_iterable(members))
    tables, hashes, start = memoryview(words), words[1::2], 0
    for target, checksum, own in zip(targets, checksums, slots, strict=True):
        end = start + len(own)
        if zlib.crc32(memoryview(hashes)[start:end]) == checksum:
            _replace_table(target, tables[2 * start : 2 * end], len(own) - own.count(_EMPTY))
        start = end
    return value


def _own_members(target: Any, members: Sequence[Any]) -> Sequence[Any]:
    """The table holds one reference to each member, so it must go on pointing at those very objects."""
    present = list(set.__iter__(target) if isinstance(target, set) else frozenset.__iter__(target))
    if len(present) != len(members):
        return ()
    if set(map(id, members)).issuperset(map(id, present)):
        return members
    members = list(map(dict(zip(present, present, strict=True)).get, members))  # Pickle copies numbers.
    return members if set(map(id, members)).issuperset(map(id, present)) else ()


def _table(slots: bytes, members: Iterator[Any]) -> array.array[int]:
    """A run of slots becomes a format, in which a member's is `%b`, so that no loop runs in Python."""
    words, removed = array.array("q"), _SLOT.pack(_removed_mark(), -1).replace(b"%", b"%%")
    for start in range(0, len(slots), _SLOTS_AT_ONCE):
        run = slots[start : start + _SLOTS_AT_ONCE]
        own = list(islice(members, run.count(_MEMBER)))
        for kind, text in ((_EMPTY, bytes(_SLOT.size)), (_MEMBER, b"%b"), (_REMOVED, removed)):
            run = run.replace(bytes([kind]), text)
        words.frombytes(run % tuple(map(_SLOT.pack, map(id, own), map(hash, own))))
    return words


@builder
def set_arranger() -> Callable[..., Any]:
    return arrange_all


_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))


@functools.cache
def _removed_mark() -> int:
    probe = {0}
    probe.remove(0)
    return array.array("q", _tables([probe])[0])[0]


def _replace_table(target: Any, table: memoryview, filled: int) -> None:
    words, fields, mask = _memory(), id(target) + object.__basicsize__, len(table) // 2 - 1
    head, built_in = fields // _WORD - 1, fields + _SMALL_TABLE * _WORD
    new = old = words[head + _TABLE]
    if mask != words[head + _MASK] and not (
        new := built_in if mask == _SMALL_MASK else _allocate(table.nbytes)
    ):
        raise MemoryError
    words[new // _WORD - 1 : new // _WORD - 1 + len(table)] = table
    words[head : head + 4] = array.array("q", [filled, words[head + _USED], mask, new])
    if old not in (new, built_in):
        _free(old)
