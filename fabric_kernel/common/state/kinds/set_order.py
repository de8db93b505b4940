"""Keeps the order in which a set iterates, so that `enumerate(labels)` numbers them alike after a move.

The order follows from the set's history of insertions, growth and removals, which its members don't tell.
So a save notes each member's slot in CPython's hash table, and a load puts it in that slot.
Most members of a long set need no note: added in order to a table of the old size, they find their slots.
"""

from __future__ import annotations

import array
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, compress, repeat
from operator import add, and_, mul, ne
from typing import Any, NamedTuple

from fabric_kernel.common.state.kinds import set_tables
from fabric_kernel.common.state.kinds.set_tables import EMPTY, FAR, HAS_KNOWN_LAYOUT
from fabric_kernel.common.state.recipes import are_constants, builder

WORTH_SPLITTING = 1000
SETS = frozenset({set, frozenset})
Layout = tuple[int, int, bool, bytes]
"""A checksum of the hashes, the table's size, whether any were removed, and the slot after each member."""


class Description(NamedTuple):
    placed: list[Any]
    layout: Layout | None
    """That of `placed`. None if no other process would hash them alike."""
    others: Sequence[Any] = ()
    """The members that find their slots if they are added after those."""
    fingerprint: int = 0
    """That of the whole table, if there are others."""


def describe(items: Any, *, may_split: bool = False) -> Description:
    iterate: Any = set.__iter__ if isinstance(items, set) else frozenset.__iter__
    if not HAS_KNOWN_LAYOUT:
        # A set's own iterator would fail if a thread changed the set before its first use.
        return Description(list(chain.from_iterable(map(iterate, [items]))), None)
    (members,), (table,) = set_tables.read([items], iterate)
    may_split = may_split and len(members) > WORTH_SPLITTING and not set_tables.had_removals(table)
    # A split set is unsound until it is full, so no member's hook may see it.
    if may_split and all(map(are_constants, _runs(members))):
        return _split(members, table)
    if not _can_be_arranged(members):
        return Description(list(members), None)
    (layout,) = zip(*_layouts([members], [table]), strict=True)
    return Description(list(members), layout)


def _split(members: tuple[Any, ...], table: bytes) -> Description:
    marks = set_tables.slot_marks(table)
    are_near = marks.translate(bytes.maketrans(FAR, EMPTY), delete=EMPTY)
    placed = [members[far.start()] for far in re.finditer(EMPTY, are_near)]
    ends = array.array("I", [far.end() for far in re.finditer(FAR, marks)])
    layout = hash(tuple(placed)), len(marks), False, ends.tobytes()
    others = list(compress(chain.from_iterable(_runs(members)), are_near))
    return Description(placed, layout, others, set_tables.fingerprint(table))


def _runs(members: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """They lie all over memory. A slice brings a run into the cache at once, and not one after the other."""
    return (members[start : start + 512] for start in range(0, len(members), 512))


def _can_be_arranged(members: Iterable[Any]) -> bool:
    by_address: Any = object.__hash__
    kinds = set(map(type, members)) - {type(None)}
    return HAS_KNOWN_LAYOUT and not any(kind.__hash__ is by_address for kind in kinds)


def _layouts(members: list[Any], tables: list[bytes]) -> list[Iterable[Any]]:
    """A column for each part of a `Layout`."""
    sizes = list(map(set_tables.size_of, tables))
    used = set_tables.used_slots(b"".join(tables))
    every_end = chain.from_iterable(map(range, repeat(1), map(add, sizes, repeat(1))))
    ends = array.array("I", compress(every_end, used)).tobytes()
    bounds = [0, *accumulate(map(mul, map(len, members), repeat(4)))]
    own_ends = map(ends.__getitem__, map(slice, bounds, bounds[1:]))
    return [map(hash, members), sizes, map(set_tables.had_removals, tables), own_ends]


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
    if HAS_KNOWN_LAYOUT and base.__len__(target) == len(members) and hash(tuple(members)) == checksum:
        set_tables.write(target, members, size, had_removals, ends)


class Arranged:
    """Pickles as `value`, whose load also arranges those of `sets` that pickle would put in another order."""

    def __init__(self, value: Any, sets: list[Any]) -> None:
        members = list(map(tuple, sets))
        wanted = list(map(ne, members, map(tuple, map(frozenset, members))))
        if not _can_be_arranged(chain.from_iterable(compress(members, wanted))):
            wanted = list(map(and_, wanted, map(_can_be_arranged, members)))
        self.value, self.layouts = value, []
        if sets := list(compress(sets, wanted)):
            members, tables = set_tables.read(sets, iter)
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
