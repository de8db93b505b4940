"""Reads and writes the hash tables of CPython's sets, in the process's own memory."""

from __future__ import annotations

import array
import ctypes
import functools
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat, takewhile, tee
from operator import add, floordiv, mul, or_
from typing import Any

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
    and sys.byteorder == "little"
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
EMPTY, NEAR, FAR = b"\0", b"\1", b"\2"
_IS_ANY = bytes([0] + 255 * [1])

_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_size_t] * 2)(("PyMem_Calloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))


def read(sets: list[Any], iterate: Callable[[Any], Any]) -> tuple[list[Any], ...]:
    """Each set's members, and a copy of each one's table."""
    addresses, masks = (map(_memory().__getitem__, _fields(sets, number)) for number in (_TABLE, _MASK))
    starts, again = tee(map(add, addresses, repeat(-_WORD)))
    stops = map(add, again, map(mul, map(add, masks, repeat(1)), repeat(_SLOT)))
    characters: Any = _memory().obj
    tables = map(characters.__getitem__, map(slice, starts, stops))
    readings: list[Iterable[Any]] = [map(tuple, map(iterate, sets)), tables]
    # Both run here, in C, so no thread can come between them. Slots from another moment would ruin a set.
    return tuple(map(list, readings))


def size_of(table: bytes) -> int:
    return len(table) // _SLOT


def had_removals(table: bytes) -> bool:
    return _removed_slot() in table


def fingerprint(table: Any) -> int:
    """Follows the members' hashes and their slots."""
    return zlib.crc32(table[_WORD::_SLOT] + table[_WORD + 4 :: _SLOT])


def table_of(items: set[Any]) -> Any:
    """Not a copy, so it is valid only until the set changes."""
    mask, address = (_memory()[next(_fields([items], each))] for each in (_MASK, _TABLE))
    return (ctypes.c_char * ((mask + 1) * _SLOT)).from_address(address)


def used_slots(tables: bytes) -> bytes:
    """A byte for each slot, zero unless it has a member. No object lies in the first 64 KiB."""
    tables = tables.replace(_removed_slot(), bytes(_SLOT))
    address_bytes = (_number(tables[byte::_SLOT]) for byte in range(2, 6))
    return functools.reduce(or_, address_bytes).to_bytes(size_of(tables), "little")


def slot_marks(table: bytes) -> bytes:
    """`EMPTY`, `NEAR` or `FAR` for each slot. A near member is in its hash's own slot or one of the next.

    An insertion tries those first, unless they would pass the table's end. Here they must all lie in one
    block of 256, so that the work is done a byte of the hash at a time.
    """
    size = size_of(table)
    far = bytearray(table[_WORD::_SLOT])
    for slot in range(256):
        far[slot::256] = far[slot::256].translate(_far_from(slot))
    differing = _number(far)
    for byte in range(1, ((size - 1).bit_length() + 7) // 8):
        values = min(256, size >> 8 * byte)
        slots = b"".join(bytes([value]) * 256**byte for value in range(values))
        homes = table[_WORD + byte :: _SLOT].translate(bytes(range(values)) * (256 // values))
        differing |= _number(homes) ^ _number(slots * (size // len(slots)))
    are_far, are_used = (
        _number(each.translate(_IS_ANY)) for each in (differing.to_bytes(size, "little"), used_slots(table))
    )
    return ((are_far & are_used) + are_used).to_bytes(size, "little")


def write(target: Any, members: Sequence[Any], size: int, with_removals: bool, ends: bytes) -> None:
    """`members` must be all the very objects that went in, since the table holds one reference to each."""
    words, new, slots, filled = _memory(), _new_table(size), array.array("I", ends), len(members)
    before = new // _WORD - 3  # A slot early, as `ends` count from 1.
    for end, member in zip(slots, members, strict=True):
        words[before + 2 * end], words[before + 2 * end + 1] = id(member), hash(member)
    for end in slots if with_removals else ():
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


def copy(target: frozenset[Any], model: set[Any]) -> None:
    """Both must hold the very same objects."""
    if HAS_KNOWN_LAYOUT:
        table, filled = table_of(model), _memory()[next(_fields([model], _FILLED))]
        ctypes.memmove(new := _new_table(size_of(table)), table, len(table))
        _replace_table(target, new, size_of(table), filled)


@functools.cache
def _far_from(slot: int) -> bytes:
    """For each slot of a block, whether a member that belongs there is far if it lies in this one."""
    reach = [_LINEAR_PROBES * (home + _LINEAR_PROBES < 256) for home in range(256)]
    return bytes(not home <= slot <= home + reach[home] for home in range(256))


def _number(data: bytes | bytearray) -> int:
    return int.from_bytes(data, "little")


def _fields(objects: list[Any], number: int) -> Iterator[int]:
    """Where in `_memory()` each object has that word."""
    return map(floordiv, map(add, map(id, objects), repeat(_HEAD + (number - 1) * _WORD)), repeat(_WORD))


@functools.cache
def _memory() -> memoryview:
    """All of the process's memory from its second word on, since no buffer may start at address 0."""
    return memoryview((ctypes.c_char * (1 << 57)).from_address(_WORD)).cast("B").cast("q")


def _probes(code: int, mask: int) -> Iterator[int]:
    perturb = code % (1 << 64)
    slot = perturb & mask
    while True:
        yield from range(slot, slot + 1 + (_LINEAR_PROBES if slot + _LINEAR_PROBES <= mask else 0))
        perturb >>= 5
        slot = (slot * 5 + 1 + perturb) & mask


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
