"""Plain data, in a form that is safe to load from a sandbox that isn't trusted.

It is a line of JSON, then the raw buffers that the JSON refers to by position. Loading only calls the
constructors named here, and no native parser but JSON's: frames too are taken apart into arrays and lists.
"""

from __future__ import annotations

import collections
import datetime
import decimal
import fractions
import json
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.state import plain_tables
from fabric_kernel.common.state.plain_tables import only
from fabric_kernel.common.state.recipes import explain, kind_name

MAGIC = b"fabric-plain 1\n"
# JSON's own numbers stop here, since longer ones take quadratic time to read.
LARGEST_INTEGER = 2**63
HOLD_BUFFERS = ("builtins.bytes", "builtins.bytearray", "numpy.ndarray")


def _mapping(kind: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (
        lambda value: [list(value), list(value.values())],
        lambda keys, values: kind(dict(zip(only(list, keys), values, strict=True))),
    )


def _collection(kind: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return list, lambda *items: kind(items)


def _moment(kind: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (
        lambda value: [value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold],
        lambda text, zone, fold: kind.fromisoformat(text).replace(tzinfo=zone, fold=fold),
    )


# For each type: how to take a value apart, and how to put it together.
KINDS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "builtins.int": (lambda value: [hex(value)], lambda text: int(text, 16)),
    "builtins.complex": (lambda value: [value.real, value.imag], complex),
    "builtins.bytes": (lambda value: [memoryview(value)], lambda data: memoryview(data).tobytes()),
    "builtins.bytearray": (lambda value: [memoryview(value)], lambda data: bytearray(memoryview(data))),
    "builtins.range": (lambda value: [value.start, value.stop, value.step], range),
    "builtins.list": _collection(list),
    "builtins.tuple": _collection(tuple),
    "builtins.set": _collection(set),
    "builtins.frozenset": _collection(frozenset),
    "builtins.dict": _mapping(dict),
    "collections.defaultdict": _mapping(dict),
    "collections.OrderedDict": _mapping(collections.OrderedDict),
    "collections.Counter": _mapping(collections.Counter),
    "collections.deque": (
        lambda value: [list(value), value.maxlen],
        lambda items, most: collections.deque(only(list, items), most),
    ),
    "datetime.date": (lambda value: [value.isoformat()], datetime.date.fromisoformat),
    "datetime.datetime": _moment(datetime.datetime),
    "datetime.time": _moment(datetime.time),
    "datetime.timedelta": (lambda value: [value.days, value.seconds, value.microseconds], datetime.timedelta),
    "datetime.timezone": (lambda value: [value.utcoffset(None)], datetime.timezone),
    "zoneinfo.ZoneInfo": (lambda value: [value.key], zoneinfo.ZoneInfo),
    "decimal.Decimal": (lambda value: [str(value)], decimal.Decimal),
    "fractions.Fraction": (
        lambda value: [value.numerator, value.denominator],
        lambda top, bottom: fractions.Fraction(top, int(bottom)),
    ),
    "uuid.UUID": (lambda value: [value.hex], uuid.UUID),
    "pathlib.PosixPath": (lambda value: [str(value)], pathlib.Path),
    **plain_tables.KINDS,
}


def _encode(value: Any, buffers: list[memoryview], is_part: bool = False) -> Any:
    kind = type(value)
    if value is None or kind in (bool, float, str) or (kind is int and abs(value) < LARGEST_INTEGER):
        return value
    if kind is memoryview and is_part:
        buffers.append(value)
        return {"buffer": len(buffers) - 1}
    name = plain_tables.family_of(kind) or kind_name(kind)
    if name not in KINDS:
        raise AgentError(
            f"A {kind.__name__} is not plain data, and only that comes back from an untrusted sandbox. "
            "Convert it to numbers, text, dates, containers, arrays or data frames.",
            "usage",
        )
    return [name, *(_encode(part, buffers, name in HOLD_BUFFERS) for part in KINDS[name][0](value))]


def _decode(node: Any, buffers: dict[int, memoryview]) -> Any:
    if isinstance(node, dict):
        # Each is handed out once, so a small message can't grow into a large value.
        return buffers.pop(node["buffer"])
    if isinstance(node, list):
        parts = [_decode(part, buffers) for part in node[1:]]
        if node[0] not in HOLD_BUFFERS and memoryview in map(type, parts):
            raise ValueError("a buffer is out of place")
        return KINDS[node[0]][1](*parts)
    return node


def dump_plain(value: Any) -> bytes:
    """Raises AgentError for anything but plain data. Shared objects come back as copies."""
    buffers: list[memoryview] = []
    try:
        tree = _encode(value, buffers)
        header = json.dumps([tree, [buffer.nbytes for buffer in buffers]], separators=(",", ":"))
    except RecursionError:
        raise AgentError("This value contains itself or is nested too deeply. Flatten it.", "usage") from None
    return b"".join([MAGIC, header.encode(), b"\n", *buffers])


def load_plain(data: bytes) -> Any:
    """Runs no code from `data`, whatever it holds. Raises AgentError if it is not what `dump_plain` makes."""
    try:
        if not data.startswith(MAGIC):
            raise ValueError("unknown format")
        start = data.index(b"\n", len(MAGIC)) + 1
        tree, sizes = json.loads(data[len(MAGIC) : start])
        if min(sizes, default=0) < 0 or start + sum(sizes) != len(data):
            raise ValueError("wrong length")
        buffers = {}
        for number, size in enumerate(sizes):
            buffers[number] = memoryview(data)[start : start + size]
            start += size
        return _decode(tree, buffers)
    except ImportError as error:
        raise AgentError(f"This value needs {error.name}, which is not installed here. Install it.") from None
    except Exception as error:
        raise AgentError(
            f"The value that the sandbox sent is damaged ({explain(error)}).", "transfer"
        ) from None
