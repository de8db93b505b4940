"""Cuts a long container where its content says, so that an insertion changes only the segments near it."""

from __future__ import annotations

import gc
import zlib
from collections.abc import Iterator
from itertools import islice, repeat
from operator import and_, getitem, ne
from typing import Any

from fabric_kernel.common.state.recipes import ATOMS, CONTAINERS, NUMBERS, VALUES, kind_name

SEGMENT_BYTES = 128 * 1024
SHORTEST = 128


def _parts(item: Any) -> Any:
    kind = type(item)
    if kind is dict:
        return islice(item.values(), 8)
    if kind is list or kind is tuple:
        return item[:8]
    if kind is set or kind is frozenset:
        return islice(item, 8)
    if isinstance(item, tuple):
        return islice(tuple.__iter__(item), 8)
    try:
        return islice(object.__getattribute__(item, "__dict__").values(), 8)
    except AttributeError:
        return [part for part in gc.get_referents(item)[:8] if type(part) in ATOMS]


def _mark(item: Any, depth: int = 2) -> int:
    """A cheap hash of an item's content that is the same in every process."""
    kind = type(item)
    if kind is int or kind is bool or (kind is float and item == item):
        return hash((item,)) >> 32
    if kind is str:
        return zlib.crc32((item if len(item) < 128 else item[:64] + item[-64:]).encode("utf-8", "replace"))
    if kind is bytes:
        return zlib.crc32(item[:128])
    if kind not in CONTAINERS:
        name = kind_name(kind)
        if name == "numpy.ndarray":
            return 0 if item.dtype.hasobject else zlib.crc32(item.flat[:16].tobytes())
        if name in VALUES:
            return zlib.crc32(str(item).encode(errors="replace"))
    return sum(map(_mark, _parts(item), repeat(depth - 1))) if depth else 0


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


def _quick_marks(items: list[Any], place: int) -> list[int]:
    """Marks of the number or the text that each item is or has there, in loops that run in C. Or none."""
    for _ in range(3):
        kinds = set(map(type, items))
        if kinds <= NUMBERS:
            return [] if any(map(ne, items, items)) else list(map(hash, zip(items)))
        if kinds == {str}:
            ends: Any = map(getitem, items, repeat(slice(-128, None)))
            return list(map(zlib.crc32, map(str.encode, ends, repeat("utf-8"), repeat("replace"))))
        if not kinds <= CONTAINERS:
            break
        rows = map(dict.values, items) if kinds == {dict} else items
        items, place = list(map(next, map(islice, rows, repeat(place), repeat(None)), repeat(0))), 0
    return []


def _end_by_one_part(column: Any, place: int, earliest: int, mask: int) -> int | None:
    """None if that part doesn't tell the rows apart."""
    for start in range(earliest, earliest + 8 * (mask + 1), step := max(8, (mask + 1) // 2)):
        marks = _quick_marks(list(column[start : start + step]), place)
        if 2 * len(set(marks)) <= step:
            break
        if 0 in (remainders := list(map(and_, marks, repeat(mask << 8)))):
            return start + remainders.index(0) + 1
    return None


def _end_of_segment(columns: tuple[Any, ...], start: int, length: int) -> int:
    if length - start <= SHORTEST:
        return length
    weight = sum(_weight(item) for column in columns for item in column[start : start + 4]) // 4
    least = max(4, SEGMENT_BYTES >> (weight - 1).bit_length())
    mask = min(least // 4, 256) - 1
    if start + least >= length:
        return length
    for place in (0, 1, 4):  # Rows mostly begin with an id or a name, but texts with one and the same token.
        if end := _end_by_one_part(columns[0], place, start + least, mask):
            return end
    # Each item shifts the older ones out, so a cut depends on the last few only.
    rolling, end, marks = 0, start + least - min(8, least), set()
    for item in columns[0][end : start + least + 8 * (mask + 1)]:
        marks.add(mark := _mark(item))
        rolling = ((rolling << 1) + mark) & mask
        end += 1
        is_monotonous = end - start - least > SHORTEST // 4 and len(marks) <= 2
        if (rolling == mask and end >= start + least) or is_monotonous:
            break
    return max(end, start + 1)


def segments(columns: tuple[Any, ...]) -> Iterator[list[Any]]:
    """Runs of items, or of keys followed by their values. An insertion changes only those near it."""
    start, length = 0, len(columns[0])
    while start < length:
        end = _end_of_segment(columns, start, length)
        segment = columns[0][start:end]
        if type(segment) is not list:
            segment = list(segment)
        for column in columns[1:]:
            segment += column[start:end]
        yield segment
        start = end
