"""Looks for sets in a pickle, which is far quicker than to look at the objects that it was made of."""

from __future__ import annotations

import functools
import pickle
import pickletools
import re

_SETS = (pickle.EMPTY_SET + pickle.MEMOIZE + pickle.MARK, pickle.FROZENSET + pickle.MEMOIZE)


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
