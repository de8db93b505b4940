"""Which objects a pickler has written.

`Pickler.memo.copy()` makes three objects for each, and takes as long as the pickling did. So we read a large
memo where it is, as the hash table of CPython's `_pickle.c`.
"""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Collection, Iterable, Iterator
from itertools import compress, count, repeat
from typing import Any

from fabric_kernel.common.state.kinds.set_tables import HAS_KNOWN_LAYOUT
from fabric_kernel.common.state.subgraphs.opcodes import numbers_in

WORTH_READING = 20_000
_ASKED_AT_ONCE = 2048


class Memo(Collection[int]):
    """The objects' ids, apart from those in `without`. It is valid until the pickler writes again."""

    def __init__(self, pickler: Any, without: Iterable[int]) -> None:
        self._pickler, self._without = pickler, set(without)
        self._copy: dict[int, tuple[int, Any]] | None = None
        self._length = 0
        if HAS_KNOWN_LAYOUT:
            table = ctypes.c_ssize_t.from_address(id(pickler) + object.__basicsize__).value
            self._mask, self._length, size, address = (ctypes.c_ssize_t * 4).from_address(table)[:]
            # Each slot is an address, then a number.
            slots = memoryview((ctypes.c_char * (16 * size)).from_address(address)).cast("B").cast("q")
            self._addresses, self._numbers = slots[::2], slots[1::2]
        if self._length < WORTH_READING:
            self._copy = pickler.memo.copy()
            self._length = len(self._copy)
            self._copied_numbers = {
                identity: self._copy[identity][0] for identity in self._copy.keys() - self._without
            }

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        """It gives those that are left out too."""
        return filter(None, self._addresses) if self._copy is None else iter(self._copy)

    def __contains__(self, identity: Any) -> bool:
        return self.numbers_of([identity]) != [0]

    @functools.cached_property
    def objects(self) -> list[Any]:
        """With those that are left out."""
        if self._copy is not None:
            return [value for _, value in self._copy.values()]
        addresses = array.array("q", self)
        return (ctypes.py_object * len(addresses)).from_buffer(addresses)[:]

    def of_kinds(self, bases: tuple[type, ...], *, subclasses: bool = True) -> list[Any]:
        """Those of `objects`. They lie all over memory, so no others are touched."""
        wanted = {kind for kind in self._kinds if issubclass(kind, bases)} if subclasses else set(bases)
        places = compress(count(), map(wanted.__contains__, self._kind_of_each))
        return list(map(self.objects.__getitem__, places))

    @functools.cached_property
    def _kind_of_each(self) -> list[type]:
        return list(map(type, self.objects))

    @functools.cached_property
    def _kinds(self) -> set[type]:
        return set(self._kind_of_each)

    def object_with(self, identity: int) -> Any:
        if identity not in self:
            raise KeyError(identity)
        return (
            ctypes.cast(identity, ctypes.py_object).value if self._copy is None else self._copy[identity][1]
        )

    def numbers_of(self, ids: Iterable[int]) -> list[int]:
        """Each one's number in the memo, or 0. The first object, whose number that is, is always left out."""
        without, numbers = self._without, []
        if self._copy is not None:
            return list(map(self._copied_numbers.get, ids, repeat(0)))
        addresses, mask = self._addresses, self._mask
        for identity in ids:
            slot = (perturb := identity >> 3) & mask
            while (found := addresses[slot]) and found != identity:
                slot = (5 * slot + perturb + 1) & mask
                perturb >>= 5
            numbers.append(self._numbers[slot] if found and identity not in without else 0)
        return numbers

    def numbers_of_many(self, objects: list[Any]) -> list[int]:
        """As `numbers_of`. Where all of a run are inside, the pickler itself tells, ten times as fast."""
        numbers: list[int] = []
        for start in range(0, len(objects), _ASKED_AT_ONCE):
            run = tuple(objects[start : start + _ASKED_AT_ONCE])
            may_ask = self._copy is None and self._without.isdisjoint(map(id, run))
            numbers += (may_ask and numbers_in(self._pickler.mention(run), len(run))) or self.numbers_of(
                map(id, run)
            )
        return numbers

    def ids_also_in(self, ids: Collection[int]) -> list[int]:
        """Goes through the smaller of the two."""
        if isinstance(ids, Memo) and len(self) < len(ids):
            return ids.ids_also_in(self)
        candidates = list(ids if 3 * len(ids) < len(self) else set(ids).intersection(self))
        pairs = zip(candidates, self.numbers_of(candidates), strict=True)
        return [identity for identity, number in pairs if number and identity in ids]
