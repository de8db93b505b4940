"""A quick checksum of a value that is the same in another process, to tell whether an input has changed."""

from __future__ import annotations

import sys
import types
import zlib
from collections.abc import Iterable
from itertools import islice
from typing import Any

Fingerprint = tuple[int, bool]
"""The checksum, and whether it covers the whole value."""

MAX_OBJECTS = 5000
MAX_BYTES = 64 << 20
# Nearly all objects of these packages move, so what they were made from needs no checksum.
_MOVABLE = frozenset({"matplotlib", "numpy", "pandas", "polars", "pyarrow", "scipy", "sklearn", "torch"})
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_COLLECTIONS = (list, tuple, set, frozenset)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def may_not_move(value: Any, depth: int = 2) -> bool:
    """A guess that runs none of the value's code."""
    kind = type(value)
    if issubclass(kind, _PLAIN + _DEFINITIONS) or _package(kind) in _MOVABLE:
        return False
    if kind is dict or kind in _COLLECTIONS:
        parts = islice(value.values() if kind is dict else value, 8)
        return depth > 0 and any(may_not_move(part, depth - 1) for part in parts)
    return not any("__reduce__" in vars(base) or "__setstate__" in vars(base) for base in kind.__mro__[:-1])


def globals_read_by(names: Iterable[str], namespace: dict[str, Any]) -> set[str]:
    """The variables that the notebook's functions among `names` mention, and so on through those."""
    found: set[str] = set()
    pending = [namespace.get(name) for name in names]
    while pending:
        value = pending.pop()
        if type(value) is types.FunctionType and value.__globals__ is namespace:
            pending.append(value.__code__)
        elif type(value) is types.CodeType:
            new = (namespace.keys() & value.co_names) - found
            found |= new
            pending += [*value.co_consts, *map(namespace.get, new)]
    return found


class _Checksum:
    def __init__(self, workspace: str) -> None:
        self.sum, self.is_whole = 0, True
        self._workspace, self._objects_left, self._bytes_left = workspace, MAX_OBJECTS, MAX_BYTES

    def add(self, value: Any, depth: int = 0) -> None:
        self._objects_left -= 1
        kind = type(value)
        self._text(kind.__name__)
        if kind is str or _package(kind) == "pathlib":
            self._text(str(value).removeprefix(self._workspace))
        elif kind is bytes or kind is bytearray:
            self._bytes(value)
        elif kind in _PLAIN or kind is range or _package(kind) in ("datetime", "decimal", "fractions"):
            self._text(hex(value) if kind is int else repr(value))
        elif depth > 8 or issubclass(kind, _DEFINITIONS):
            self.is_whole = False
        elif kind is set or kind is frozenset:
            self._text(str(len(value)))
            self.is_whole = False
        elif isinstance(value, list | tuple | dict):
            self._all(value.items() if isinstance(value, dict) else value, len(value), depth)
        elif _package(kind) == "numpy" and hasattr(value, "shape"):
            self._array(sys.modules["numpy"].asarray(value), depth)
        elif (parts := _parts(value)) is not None:
            self._all(parts, len(parts), depth)
        else:
            attributes = getattr(value, "__dict__", {}).items()
            public = [
                item for item in attributes if item[0][:1] != "_" or item[0] in ("_parameters", "_modules")
            ]
            self._all(sorted(public, key=lambda item: item[0]), 0, depth)
            self.is_whole = False

    def _all(self, parts: Iterable[Any], count: int, depth: int) -> None:
        self._text(str(count))
        for part in parts:
            if self._objects_left < 0:
                self.is_whole = False
                return
            self.add(part, depth + 1)

    def _array(self, values: Any, depth: int) -> None:
        self._text(f"{values.shape}{values.dtype}")
        if values.dtype.hasobject or values.dtype.kind == "T":
            self._all(values.flat, values.size, depth)
        elif values.nbytes > self._bytes_left:
            self._bytes(values.flat[:: values.size // 10_000 + 1].tobytes())
            self.is_whole = False
        elif values.size:
            self._bytes(values.ravel().view("u1"))

    def _text(self, text: str) -> None:
        self._bytes(text.encode(errors="replace"))

    def _bytes(self, data: Any) -> None:
        self._bytes_left -= len(data)
        self.sum = zlib.crc32(data, self.sum)


def _parts(value: Any) -> list[Any] | None:
    """The arrays and labels of a frame, a series, a tensor or a sparse matrix."""
    package, name = _package(type(value)), type(value).__name__
    if package in ("pandas", "polars") and name == "DataFrame":
        columns = [column for _, column in value.items()] if package == "pandas" else value.get_columns()
        return [getattr(value, "index", None), *columns]
    if package in ("pandas", "polars") and name.endswith(("Series", "Index")):
        is_numeric = getattr(value.dtype, "kind", "") in tuple("biufcmM") or package == "polars"
        return [value.name, len(value), value.to_numpy() if is_numeric else list(value[: MAX_OBJECTS + 1])]
    if package == "torch" and name in ("Tensor", "Parameter"):
        return [value.detach().cpu().numpy()] if value.numel() < MAX_BYTES // 8 else None
    return None


def fingerprint(value: Any, workspace: str) -> Fingerprint:
    checksum = _Checksum(workspace)
    try:
        checksum.add(value)
    except Exception:  # A library's object may refuse anything. Only the cells' text can then show a change.
        return 0, False
    return checksum.sum, checksum.is_whole
