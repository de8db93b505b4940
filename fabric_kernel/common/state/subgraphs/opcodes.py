"""Reads and writes pickles directly, where that is far quicker than to go through their objects."""

from __future__ import annotations

import functools
import pickle
import pickletools
import re
import struct
from collections.abc import Sequence

_SETS = (pickle.EMPTY_SET + pickle.MEMOIZE + pickle.MARK, pickle.FROZENSET + pickle.MEMOIZE)
_SHORTEST_WITH_A_MARK = 4
_BEFORE_ITEMS = 12
"""The bytes of a tuple's protocol, frame and mark."""
_REFERENCE = re.compile(pickle.LONG_BINGET + b"....|" + pickle.BINGET + b".", re.DOTALL)


@functools.cache
def _run_without_sets() -> re.Pattern[bytes]:
    """Matches the usual opcodes with their arguments, and stops at a set or at a long value."""
    by_width: dict[int, bytes] = {}
    for opcode in pickletools.opcodes:
        width = opcode.arg.n if opcode.arg else 0
        if opcode.name not in ("EMPTY_SET", "FROZENSET"):
            by_width[width] = by_width.get(width, b"") + re.escape(opcode.code.encode("latin-1"))
    fixed = [b"[%b].{%d}" % (codes, width) for width, codes in sorted(by_width.items()) if width >= 0]
    counted = b"|".join(b"\\x%02x.{%d}" % (length, length) for length in range(256))
    short = b"[%b](?:%b)" % (by_width[pickletools.TAKEN_FROM_ARGUMENT1], counted)
    return re.compile(b"(?:%b)*" % b"|".join([*fixed, short]), re.DOTALL)


def may_make_a_set(part: bytes) -> bool:
    """`part` is what the pickler wrote at once. Bytes within a number can look like opcodes."""
    return any(opcodes in part for opcodes in _SETS) and not _run_without_sets().fullmatch(part)


def references_to(numbers: Sequence[int]) -> bytes:
    """A pickle of the list of those entries of the memo."""
    packed = struct.pack(f"<{len(numbers)}I", *numbers)
    references = bytearray(pickle.LONG_BINGET + bytes(4)) * len(numbers)
    for byte in range(4):
        references[1 + byte :: 5] = packed[byte::4]
    return pickle.MARK + references + pickle.LIST + pickle.STOP


def numbers_in(references: bytes, count: int) -> list[int] | None:
    """The entries of the memo that a pickle of a tuple names, if its items are all references."""
    if count < _SHORTEST_WITH_A_MARK:
        return None
    body = bytearray(references[_BEFORE_ITEMS:-2])
    if len(body) == 5 * count and body[::5] == pickle.LONG_BINGET * count:
        del body[::5]
        return list(struct.unpack(f"<{count}I", body))
    found = _REFERENCE.findall(body)  # The memo's first entries have short ones.
    if len(found) != count or sum(map(len, found)) != len(body):
        return None
    return [int.from_bytes(each[1:], "little") for each in found]
