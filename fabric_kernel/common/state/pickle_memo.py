"""Which objects a pickler has written.

`Pickler.memo.copy()` makes three objects for each, and takes as long as the pickling did. So of a large memo
we copy the bytes, which are a hash table of CPython's `_pickle.c`.
"""

from __future__ import annotations

import array
import ctypes
import pickle
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from fabric_kernel.common.state.kinds.set_order import HAS_KNOWN_LAYOUT

WORTH_READING = 20_000

Memo = Mapping[int, tuple[int, Any]]
"""By id, each object's number in the memo, and the object."""


def memo_of(pickler: pickle.Pickler, without: Iterable[int]) -> Memo:
    """What the pickler has written so far, apart from the objects with these ids."""
    if HAS_KNOWN_LAYOUT and _header(pickler)[1] >= WORTH_READING:
        return _Table(pickler, set(without))
    copy = pickler.memo.copy()
    for identity in without:
        copy.pop(identity, None)
    return copy


def objects_in(memo: Memo) -> list[Any]:
    return memo.objects if isinstance(memo, _Table) else [value for _, value in memo.values()]


def ids_in_both(memo: Memo, ids: Collection[int]) -> Iterator[int]:
    candidates = ids if 10 * len(ids) < len(memo) else set(ids).intersection(memo)
    return (identity for identity in candidates if identity in memo and identity in ids)


def _header(pickler: pickle.Pickler) -> list[int]:
    """The table's mask, the slots in use, all slots, and the address of the first."""
    table = ctypes.c_ssize_t.from_address(id(pickler) + object.__basicsize__).value
    return (ctypes.c_ssize_t * 4).from_address(table)[:]


class _Table(Mapping[int, tuple[int, Any]]):
    """Iterating and `objects` also give those that are left out."""

    def __init__(self, pickler: pickle.Pickler, without: set[int]) -> None:
        self._without = without
        self._mask, _, size, address = _header(pickler)
        # Each slot is an address, then a number.
        self._slots = memoryview(bytes((ctypes.c_char * (16 * size)).from_address(address))).cast("q")
        addresses = array.array("q", self)
        self.objects: list[Any] = (ctypes.py_object * len(addresses)).from_buffer(addresses)[:]

    def __len__(self) -> int:
        return len(self.objects)

    def __iter__(self) -> Iterator[int]:
        return filter(None, self._slots[::2])

    def __contains__(self, identity: Any) -> bool:
        return self._number(identity) >= 0

    def __getitem__(self, identity: int) -> tuple[int, Any]:
        if (number := self._number(identity)) < 0:
            raise KeyError(identity)
        return number, ctypes.cast(identity, ctypes.py_object).value

    def _number(self, identity: int) -> int:
        slots, mask, perturb = self._slots, self._mask, identity >> 3
        slot = perturb & mask
        while found := slots[2 * slot]:
            if found == identity:
                return -1 if identity in self._without else slots[2 * slot + 1]
            slot = (5 * slot + perturb + 1) & mask
            perturb >>= 5
        return -1
