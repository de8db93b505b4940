"""Pickles a subgraph, and checks that pickle will bring it back as it is."""

from __future__ import annotations

import array
import collections
import gc
import pickle
import sys
import types
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, compress, repeat
from operator import is_, itemgetter
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds import nans, set_order
from fabric_kernel.common.state.recipes import (
    ATOMS,
    CONTAINERS,
    VALUES,
    Recipe,
    Unmovable,
    kind_name,
    reducer,
)
from fabric_kernel.common.state.storage import Data, Store, Stream
from fabric_kernel.common.state.subgraphs.memo import Memo
from fabric_kernel.common.state.subgraphs.opcodes import may_make_a_set
from fabric_kernel.common.state.subgraphs.pickler import NAN_NUMBER, Parts, Pickler, Unsuited
from fabric_kernel.common.state.subgraphs.unpacking import subgraph_member, subgraph_members

# With fewer objects inside, or fewer than this many for each one outside, nothing is gained.
MIN_OBJECTS = 200
MIN_INSIDE_PER_OUTSIDE = 4
MAX_KEYS_IN_KEYS = 4
# Before Python 3.12, a higher recursion limit would let the pickler overflow the C stack.
SAFE_RECURSION_LIMIT = 10_000
WITH_ITEMS = (*CONTAINERS, collections.deque)
HASHING = (dict, set, frozenset)

Known = Sequence[Collection[int]]
"""The ids of objects that are written elsewhere."""


class Subgraph:
    def __init__(self) -> None:
        self.parts = Parts()
        self.outside: list[Any] = []
        """What the pickle refers to, and the writer must write first."""
        self.seeded = 0
        """How many of `outside` the pickler's memo began with."""
        self.inside: Memo

    def store(self, store: Store) -> Data:
        stream = Stream(store)
        for part in self.parts:
            stream.write(part)
        self.parts.clear()
        return stream.finish()

    def number_of(self, value: Any) -> int:
        return self.inside.numbers_of([id(value)])[0]

    def recipe_for(self, value: Any) -> Recipe:
        return Recipe(subgraph_member, self, self.number_of(value))

    def recipe_for_many(self, store: Store, numbers: Iterable[int]) -> Recipe:
        return Recipe(subgraph_members, self, store.put(array.array("I", numbers)))


@reducer("fabric_kernel.Subgraph")
def _subgraph(saving: Saving, subgraph: Subgraph) -> Recipe:
    raise Unmovable("part of another variable")


def has_identity(value: Any) -> bool:
    """Whether a copy could be told from the object itself."""
    if type(value) is tuple:
        return not ATOMS.issuperset(map(type, value))
    return type(value) not in ATOMS and kind_name(type(value)) not in VALUES


def _of_kinds(objects: list[Any], kinds: Any) -> list[Any]:
    return list(compress(objects, map(kinds.__contains__, map(type, objects))))


def _keys_in(objects: list[Any]) -> list[Any]:
    """The keys and members of the dicts and sets among these, apart from constants."""
    kinds = set(map(type, objects))
    keys: list[Any] = []
    for base in HASHING:
        if wanted := {kind for kind in kinds if issubclass(kind, base)}:
            keys += chain.from_iterable(map(base.__iter__, _of_kinds(objects, wanted)))
    return _of_kinds(keys, set(map(type, keys)) - ATOMS)


def _reached_from(layer: list[Any], outside: list[Any]) -> list[Any]:
    seen = {id(each): each for each in outside}
    boundary, definitions = len(seen), (type, types.FunctionType, types.ModuleType)
    while layer:
        layer = _of_kinds(
            layer, {kind for kind in set(map(type, layer)) - ATOMS if not issubclass(kind, definitions)}
        )
        fresh = dict(zip(map(id, layer), layer, strict=True))
        for identity in fresh.keys() & seen.keys():
            del fresh[identity]
        seen |= fresh
        layer = gc.get_referents(*fresh.values())
    return list(seen.values())[boundary:]


def _has_keys_in_a_cycle(pickler: Pickler, inside: Memo) -> bool:
    """Pickle would hash a key that leads back to its dict before the key has its attributes."""
    # A hook may give a set as a list, and make it again as it loads.
    keys = _keys_in(inside.of_kinds(HASHING))
    keys += inside.of_kinds(tuple(pickler.hashed_kinds), subclasses=False) if pickler.has_hooks else []
    for _ in range(MAX_KEYS_IN_KEYS):
        keys = keys and _keys_in(_reached_from(keys, pickler.outside))
    return bool(keys)


def _keep_numpys_nan(subgraph: Subgraph) -> None:
    """Pickle writes a float out each time. Put a reference in its place, if all that look like it are it."""
    containers = subgraph.inside.of_kinds(WITH_ITEMS)
    if not (uses := sum(map(is_, gc.get_referents(*containers), repeat(nans.of_numpy())))):
        return
    if uses != sum(part.count(nans.IN_PICKLE) for part in subgraph.parts):
        raise Unsuited
    # As long as the float was, since frames have their lengths.
    reference = pickle.LONG_BINGET + NAN_NUMBER.to_bytes(4, "little") + 2 * (pickle.NONE + pickle.POP)
    subgraph.parts[:] = [part.replace(nans.IN_PICKLE, reference) for part in subgraph.parts]
    subgraph.outside[NAN_NUMBER - 1] = nans.of_numpy()


def _pickle(saving: Saving, root: Any, known: Known, containers: list[Any], subgraph: Subgraph) -> list[Any]:
    """Fills `subgraph`. Returns the objects that it took in though they are written elsewhere."""
    pickler = Pickler(saving, subgraph.parts, known[0], containers)
    subgraph.outside, subgraph.seeded = pickler.outside, pickler.seeded
    inside = subgraph.inside = pickler.add(root)
    ids = list(chain.from_iterable(map(inside.ids_also_in, known)))
    in_order = dict(sorted(zip(inside.numbers_of(ids), ids, strict=True))).values()
    if shared := list(filter(has_identity, map(inside.object_with, in_order))):
        return shared
    if pickler.hashed_kinds and _has_keys_in_a_cycle(pickler, inside):
        raise Unsuited
    if nans.of_numpy() and any(nans.IN_PICKLE in part for part in subgraph.parts):
        _keep_numpys_nan(subgraph)
    has_sets = any(map(may_make_a_set, subgraph.parts))
    sets = inside.of_kinds(tuple(set_order.SETS), subclasses=False) if has_sets else []
    numbered = sorted(zip(inside.numbers_of(map(id, sets)), sets, strict=True), key=itemgetter(0))
    subgraph.inside = pickler.add(set_order.Arranged(None, [each for number, each in numbered if number]))
    return []


def pack(saving: Saving, root: Any, known: Known, borrowed: list[Any]) -> tuple[Subgraph | None, int]:
    """The subgraph, or None if it would gain nothing; and the bytes that were pickled to find out.

    `borrowed` are objects of earlier records that it is likely to meet.
    """
    subgraph, containers = Subgraph(), _of_kinds(borrowed, CONTAINERS)
    if sys.version_info < (3, 12) and sys.getrecursionlimit() > SAFE_RECURSION_LIMIT:
        return None, 0
    try:
        shared = _pickle(saving, root, known, containers, subgraph)
        if shared and MIN_INSIDE_PER_OUTSIDE * len(shared) <= len(subgraph.inside):
            # Built-in containers pass no hook, so only a second run can leave them out.
            shared = _pickle(saving, root, known, containers + shared, subgraph := Subgraph())
        if shared:
            raise Unsuited
    except Exception:
        # The writer meets the same object again, and then names it if it can't be saved.
        return None, subgraph.parts.size
    least = max(MIN_OBJECTS, MIN_INSIDE_PER_OUTSIDE * len(subgraph.outside))
    is_worthwhile = id(root) in subgraph.inside and len(subgraph.inside) >= least
    return subgraph if is_worthwhile else None, subgraph.parts.size
