"""A segment of a long container, pickled at C speed where that is safe.

An object that only its container refers to can't be shared with anything, so it needs no place in the
writer's tables. Shared ones are exported from the pickle, or left outside it for the writer to follow.
"""

from __future__ import annotations

import enum
import gc
import io
import pickle
import sys
import types
import weakref
from collections.abc import Container
from itertools import chain, compress, repeat
from operator import is_, not_
from typing import TYPE_CHECKING, Any, NamedTuple

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds import instances, is_ordinary, nans, set_order
from fabric_kernel.common.state.kinds.layouts import has_python_method
from fabric_kernel.common.state.kinds.references import name_of
from fabric_kernel.common.state.recipes import ATOMS, CONTAINERS, NUMBERS, VALUES, Recipe, kind_name
from fabric_kernel.common.state.storage import PROTOCOL, Data, Store, Stream, seed_memo

if TYPE_CHECKING:
    from fabric_kernel.common.state.subgraphs.packing import Subgraph

WORTHWHILE = 32
# A longer container gets segments of its own.
LONG = 1024
MAX_DEPTH = 20


def _count_of_unshared() -> int:
    holder: list[Any] = [[]]
    layer = gc.get_referents(holder)
    return max(map(sys.getrefcount, layer.copy()))


UNSHARED = _count_of_unshared()


class _Tangled(Exception):
    """Exports refer to each other, so the pickler might meet a cycle or recurse without bound."""


class ManySmallObjects(Exception):
    """So many objects are shared or nested that the record is better written with subgraphs."""


class Earlier(NamedTuple):
    """The objects that are written already: the ids of single ones, and subgraphs."""

    ids: Container[int]
    subgraphs: list[Subgraph]

    def has(self, identity: int) -> bool:
        return identity in self.ids or any(identity in subgraph.inside for subgraph in self.subgraphs)

    def selection(self, store: Store, segment: list[Any]) -> Recipe | None:
        """The list of these, if one subgraph has them all, as after a filter or a sort."""
        sample = segment[:: len(segment) // 8 + 1]
        for subgraph in self.subgraphs if ATOMS.isdisjoint(map(type, sample)) else ():
            inside = subgraph.inside
            if all(inside.numbers_of(map(id, sample))) and all(numbers := inside.numbers_of_many(segment)):
                return subgraph.recipe_for_many(store, numbers)
        return None


class _Survey:
    """Sorts all that a segment holds, a layer at a time, so that the loops run in C.

    With `may_export`, shared objects that are not yet written stay inside, as `exports`.
    """

    def __init__(
        self,
        saving: Saving,
        segment: list[Any],
        copied: bool,
        earlier: Earlier,
        may_export: bool,
        most_shared: float,
    ) -> None:
        self._saving, self._earlier, self._most_shared = saving, earlier, most_shared
        self._may_export = may_export
        self.borrowed: dict[Subgraph, dict[int, Any]] = {}
        self.outside: dict[int, Any] = {}
        self.exports: dict[int, Any] = {}
        self.kinds: set[type] = set()
        self.sets: list[Any] = []
        self._visit(segment, UNSHARED + copied, 0)

    def _visit(self, layer: list[Any], unshared: int, depth: int) -> None:
        if ATOMS.issuperset(map(type, layer)):
            return
        each_kind = list(map(type, layer))
        for kind in (kinds := dict.fromkeys(each_kind)):
            if kind in ATOMS or kind_name(kind) in VALUES:
                continue
            self.kinds.add(kind)
            group = list(compress(layer, map(is_, each_kind, repeat(kind))) if len(kinds) > 1 else layer)
            if (
                self._earlier.subgraphs
                and len(group) >= WORTHWHILE
                and not (group := self._borrow(group, unshared))
            ):
                continue
            if depth < MAX_DEPTH and (kind in CONTAINERS or is_ordinary(self._saving, kind)):
                if kind.__dictoffset__:
                    group = self._with_own_attributes(group)
                group = self._keep_inside(group, kind, unshared, depth)
                if len(self.exports) + len(self.outside) > self._most_shared:
                    raise ManySmallObjects
                if kind in set_order.SETS:
                    self.sets += group
                for start in range(0, len(group), 256):
                    self._visit(gc.get_referents(*group[start : start + 256]), UNSHARED, depth + 1)
            else:
                self.outside.update(zip(map(id, group), group, strict=True))

    def _borrow(self, group: list[Any], unshared: int) -> list[Any]:
        """Takes those that are in subgraphs, all at once, and returns the rest."""
        sample = [id(item) for item in group[:: len(group) // 8] if sys.getrefcount(item) > unshared + 2]
        for subgraph in self._earlier.subgraphs:
            if any(subgraph.inside.numbers_of(sample)):
                numbers = subgraph.inside.numbers_of_many(group)
                self.borrowed.setdefault(subgraph, {}).update(
                    compress(zip(numbers, group, strict=True), numbers)
                )
                group = list(compress(group, map(not_, numbers)))
        return group

    def _with_own_attributes(self, group: list[Any]) -> list[Any]:
        """Pickle would give each of those that share a `__dict__` its own."""
        are_shared = list(map(instances.UNSHARED.__lt__, map(sys.getrefcount, map(vars, group))))
        self.outside.update((id(item), item) for item in compress(group, are_shared))
        return list(compress(group, map(not_, are_shared)))

    def _keep_inside(self, group: list[Any], kind: type, unshared: int, depth: int) -> list[Any]:
        counts = list(map(sys.getrefcount, group))
        other, most = (len, LONG) if kind in CONTAINERS else (weakref.getweakrefcount, 0)
        if not group or (max(counts) <= unshared and max(map(other, group)) <= most):
            return group
        inside, fixtures = [], self._saving.fixtures
        # A library's instance may be one of its constants.
        may_export = self._may_export and (kind in CONTAINERS or kind.__module__ == "__main__")
        for item, count in zip(group, counts, strict=True):
            identity = id(item)
            if other(item) > most:
                self.outside[identity] = item
            elif count <= unshared:
                inside.append(item)
            elif not may_export or self._earlier.has(identity) or identity in fixtures:
                self.outside[identity] = item
            elif identity not in self.exports:
                self.exports[identity] = item
                inside.append(item)
            elif depth:
                raise _Tangled
        return inside

    def may_hash_the_unfinished(self) -> bool:
        """Whether a key's hash might read an outside object that a cycle has left half made."""
        return any(
            has_python_method(kind, "__hash__") and not issubclass(kind, enum.Enum) for kind in self.kinds
        ) and not all(isinstance(item, type | enum.Enum) for item in self.outside.values())


class _Pickler(pickle.Pickler):
    saving: Saving

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            # Such as the class of a date's time zone.
            if not (name := name_of(value)):
                raise pickle.PicklingError("not importable")
            self.saving.modules.add(name[0])
        return NotImplemented


class Packed(NamedTuple):
    data: Data
    """A pickled list: the segment, then the exports."""
    outside: list[Any]
    exports: list[Any]
    nan_places: bytes


class _NumberPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise pickle.PicklingError("not a number")


def _pickled_numbers(segment: list[Any]) -> bytes | None:
    """Asking each number for its type would take longer than to pickle it."""
    if not NUMBERS.issuperset(map(type, segment[::64])) or gc.get_referents(*segment):
        return None
    pickler = _NumberPickler(file := io.BytesIO(), PROTOCOL)
    try:
        pickler.dump(segment)
    except pickle.PicklingError:
        return None
    # All that has an identity enters the memo.
    return file.getvalue() if len(pickler.memo.copy()) == 1 else None


def _with_exports(
    saving: Saving, segment: list[Any], copied: bool, earlier: Earlier, most_shared: float
) -> _Survey | None:
    try:
        survey = _Survey(saving, segment, copied, earlier, True, most_shared)
    except _Tangled:
        return None
    # Exports stand or fall together, so they may depend on nothing but finished classes.
    return (
        survey
        if not survey.exports or (survey.outside.keys() <= saving.definitions and not survey.borrowed)
        else None
    )


def pack(
    saving: Saving,
    segment: list[Any],
    copied: bool,
    earlier: Earlier,
    unmade: Container[int],
    most_shared: float,
) -> Packed | None:
    """None if each item must be followed on its own."""
    if numbers := _pickled_numbers(segment):
        return Packed(
            saving.store.put(numbers), [], [], nans.places_in(segment) if nans.IN_PICKLE in numbers else b""
        )
    try:
        survey = _with_exports(saving, segment, copied, earlier, most_shared) or _Survey(
            saving, segment, copied, earlier, False, most_shared
        )
        # A cycle through an object that is yet to be made needs a link in it that can be made first.
        if survey.may_hash_the_unfinished() or any(
            map(unmade.__contains__, chain(survey.outside, survey.exports))
        ):
            return None
        outside, exports = list(survey.outside.values()), list(survey.exports.values())
        stream = Stream(saving.store)
        pickler = _Pickler(stream, PROTOCOL)
        pickler.saving = saving
        arranged = set_order.Arranged(segment + exports, survey.sets)
        seeds = outside.copy()
        for subgraph, members in survey.borrowed.items():
            seeds += members.values()
            outside.append(subgraph.recipe_for_many(saving.store, members))
        if arranged.layouts:
            seeds.append(set_order.arrange_all)
            outside.append(Recipe(set_order.set_arranger))
        seed_memo(pickler, seeds)
        pickler.dump(arranged if arranged.layouts else arranged.value)
        return Packed(stream.finish(), outside, exports, nans.places_in(segment))
    except ManySmallObjects:
        raise
    except Exception:
        # The writer meets the same object again, and then names it if it can't be saved.
        return None
