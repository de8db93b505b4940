"""Long containers: cut where their content says, and pickled at C speed where that is safe.

An object that only its container refers to can't be shared with anything, so it needs no place in the
writer's tables. Shared ones are exported from the pickle, or left outside it for the writer to follow.
"""

from __future__ import annotations

import enum
import gc
import pickle
import sys
import types
import weakref
import zlib
from collections.abc import Container, Iterator
from itertools import chain, compress, islice, repeat
from operator import is_
from typing import Any, NamedTuple

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds import is_ordinary, set_order
from fabric_kernel.common.state.kinds.references import name_of
from fabric_kernel.common.state.recipes import ATOMS, Recipe, kind_name
from fabric_kernel.common.state.storage import PROTOCOL, Data, Stream

WORTHWHILE = 32
# A longer container gets segments of its own.
LONG = 1024
MAX_DEPTH = 20
SEGMENT_BYTES = 128 * 1024

CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
# Immutable, so identity doesn't matter, and pickled alike by every Python.
VALUES = frozenset(
    [f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta")]
    + [f"numpy.{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)]
    + ["numpy.bool", "numpy.str_", "numpy.datetime64", "decimal.Decimal", "pandas.Timestamp", "uuid.UUID"]
)


def _parts(item: Any) -> Any:
    kind = type(item)
    if kind is dict:
        return islice(item.values(), 8)
    if kind is list or kind is tuple:
        return item[:8]
    if isinstance(item, tuple):
        return islice(tuple.__iter__(item), 8)
    try:
        return islice(object.__getattribute__(item, "__dict__").values(), 8)
    except AttributeError:
        return [part for part in gc.get_referents(item)[:8] if type(part) in ATOMS]


def _mark(item: Any, depth: int = 2) -> int:
    """A cheap hash of an item's content that is the same in every process."""
    kind = type(item)
    if kind is str:
        return zlib.crc32((item[:64] + item[-64:]).encode(errors="replace"))
    if kind is bytes:
        return zlib.crc32(item[:128])
    if kind is int or kind is bool or (kind is float and item == item):
        return zlib.crc32(hash(item).to_bytes(8, "little", signed=True))
    if kind not in CONTAINERS:
        name = kind_name(kind)
        if name == "numpy.ndarray":
            return 0 if item.dtype.hasobject else zlib.crc32(item.flat[:16].tobytes())
        if name in VALUES:
            return zlib.crc32(str(item).encode(errors="replace"))
    return sum(_mark(part, depth - 1) for part in _parts(item)) if depth else 0


def _weight(item: Any, depth: int = 2) -> int:
    """Roughly the bytes that an item takes when stored."""
    kind = type(item)
    if kind is str or kind is bytes:
        return 4 + len(item)
    if kind in ATOMS or not depth:
        return 8
    if kind_name(kind) == "numpy.ndarray":
        return 128 + item.nbytes
    weights = [_weight(part, depth - 1) for part in _parts(item)] or [8]
    return 8 + sum(weights) * (len(item) if kind in CONTAINERS else len(weights)) // len(weights)


def _end_of_segment(columns: tuple[Any, ...], start: int, length: int) -> int:
    if length - start <= 4 * WORTHWHILE:
        return length
    weight = sum(_weight(item) for column in columns for item in column[start : start + 4]) // 4
    least = max(4, SEGMENT_BYTES >> weight.bit_length())
    mask = min(least // 4, 256) - 1
    if start + least >= length:
        return length
    # Each item shifts the older ones out, so a cut depends on the last few only.
    rolling, end, marks = 0, start + least - min(8, least), set()
    for item in columns[0][end : start + least + 8 * (mask + 1)]:
        marks.add(mark := _mark(item))
        rolling = ((rolling << 1) + mark) & mask
        end += 1
        is_monotonous = end - start - least > WORTHWHILE and len(marks) <= 2
        if (rolling == mask and end >= start + least) or is_monotonous:
            break
    return max(end, start + 1)


def segments(columns: tuple[Any, ...]) -> Iterator[list[Any]]:
    """Runs of items, or of keys followed by their values. An insertion changes only those near it."""
    start, length = 0, len(columns[0])
    while start < length:
        end = _end_of_segment(columns, start, length)
        segment: list[Any] = []
        for column in columns:
            segment.extend(column[start:end])
        yield segment
        start = end


def _of_kind(layer: list[Any], kind: type) -> list[Any]:
    return list(compress(layer, map(is_, map(type, layer), repeat(kind))))


def _count_of_unshared() -> int:
    holder: list[Any] = [[]]
    layer = gc.get_referents(holder)
    return max(map(sys.getrefcount, _of_kind(layer, list)))


UNSHARED = _count_of_unshared()


class _Tangled(Exception):
    """Exports refer to each other, so the pickler might meet a cycle or recurse without bound."""


class ManySmallObjects(Exception):
    """So many objects are shared or nested that the record is better written with subgraphs."""


class _Survey:
    """Sorts all that a segment holds, a layer at a time, so that the loops run in C.

    Given `known`, the ids of objects already written, other shared objects stay inside, as `exports`.
    """

    def __init__(
        self,
        saving: Saving,
        segment: list[Any],
        copied: bool,
        known: Container[int] | None,
        most_shared: float,
    ) -> None:
        self._saving, self._known, self._most_shared = saving, known, most_shared
        self.outside: dict[int, Any] = {}
        self.exports: dict[int, Any] = {}
        self.kinds: set[type] = set()
        self.sets: list[Any] = []
        self._visit(segment, UNSHARED + copied, 0)

    def _visit(self, layer: list[Any], unshared: int, depth: int) -> None:
        if ATOMS.issuperset(map(type, layer)):
            return
        for kind in dict.fromkeys(map(type, layer)):
            if kind in ATOMS or kind_name(kind) in VALUES:
                continue
            self.kinds.add(kind)
            group = _of_kind(layer, kind)
            if depth < MAX_DEPTH and (kind in CONTAINERS or is_ordinary(self._saving, kind)):
                group = self._keep_inside(group, kind, unshared, depth)
                if len(self.exports) + len(self.outside) > self._most_shared:
                    raise ManySmallObjects
                if kind in set_order.SETS:
                    self.sets += group
                for start in range(0, len(group), 256):
                    self._visit(gc.get_referents(*group[start : start + 256]), UNSHARED, depth + 1)
            else:
                self.outside.update(zip(map(id, group), group, strict=True))

    def _keep_inside(self, group: list[Any], kind: type, unshared: int, depth: int) -> list[Any]:
        counts = list(map(sys.getrefcount, group))
        other, most = (len, LONG) if kind in CONTAINERS else (weakref.getweakrefcount, 0)
        if max(counts) <= unshared and max(map(other, group)) <= most:
            return group
        inside, known, fixtures = [], self._known, self._saving.fixtures
        # A library's instance may be one of its constants.
        may_export = kind in CONTAINERS or kind.__module__ == "__main__"
        for item, count in zip(group, counts, strict=True):
            identity = id(item)
            if other(item) > most:
                self.outside[identity] = item
            elif count <= unshared:
                inside.append(item)
            elif known is None or not may_export or identity in known or identity in fixtures:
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
            isinstance(kind.__hash__, types.FunctionType) and not issubclass(kind, enum.Enum)
            for kind in self.kinds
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


def _with_exports(
    saving: Saving, segment: list[Any], copied: bool, known: Container[int], most_shared: float
) -> _Survey | None:
    try:
        survey = _Survey(saving, segment, copied, known, most_shared)
    except _Tangled:
        return None
    # Exports stand or fall together, so they may depend on nothing but finished classes.
    return survey if not survey.exports or survey.outside.keys() <= saving.definitions else None


def pack(
    saving: Saving,
    segment: list[Any],
    copied: bool,
    known: Container[int],
    unmade: Container[int],
    most_shared: float,
) -> Packed | None:
    """None if each item must be followed on its own."""
    try:
        survey = _with_exports(saving, segment, copied, known, most_shared) or _Survey(
            saving, segment, copied, None, most_shared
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
        seeds = [*outside, set_order.arrange_all] if arranged.layouts else outside
        pickler.memo = {id(item): (number, item) for number, item in enumerate(seeds)}
        pickler.dump(arranged if arranged.layouts else arranged.value)
        if arranged.layouts:
            outside.append(Recipe(set_order.set_arranger))
        return Packed(stream.finish(), outside, exports)
    except ManySmallObjects:
        raise
    except Exception:
        # The writer meets the same object again, and then names it if it can't be saved.
        return None
