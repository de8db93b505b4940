"""Checks the shape of manifests and saved variables, which may come from a sandbox or a stranger."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from fabric_kernel.common.chunks.addresses import CHUNK_SIZE
from fabric_kernel.errors import UsageError

MAX_NAME = 200

Test = Callable[[Any], object]

_CHUNK = re.compile(r"[0-9a-f]{64}")
_ID = re.compile(r"[0-9a-z][0-9a-z_-]{0,63}")
_NOT_IN_NAMES = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff]")
# Surrogates other than those that stand for the bytes of a name that is not UTF-8.
_NOT_IN_PATHS = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
_MAX_PATH = 4096
_MAX_DEPTH = 64


class ShapeError(ValueError):
    """Its message continues the sentence "The snapshot is damaged: "."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ShapeError(problem)


def is_text(value: Any) -> bool:
    return isinstance(value, str)


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def is_chunk(value: Any) -> bool:
    return isinstance(value, str) and bool(_CHUNK.fullmatch(value))


def is_id(value: Any) -> bool:
    return isinstance(value, str) and bool(_ID.fullmatch(value))


def is_name(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= MAX_NAME and not _NOT_IN_NAMES.search(value)


def is_path(value: Any) -> bool:
    """Whether it stays inside the folder that it is joined to."""
    if not _is_path_text(value) or (os.name == "nt" and re.search(r"[\\:]", value)):
        return False
    return {"", ".", ".."}.isdisjoint(value.split("/"))


def check_name(name: str) -> None:
    if not is_name(name):
        raise UsageError(f"A snapshot's name is one line of at most {MAX_NAME} characters. Choose another.")


def _is_path_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= _MAX_PATH and not _NOT_IN_PATHS.search(value)


def _is_time(value: Any) -> bool:
    try:
        return is_name(value) and bool(datetime.fromisoformat(value))
    except ValueError:
        return False


def _is_shallow(value: Any) -> bool:
    """Deeper JSON may parse here and overflow the stack where it is written again."""
    level = [value]
    for _ in range(_MAX_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [inner for group in members for inner in group if isinstance(inner, dict | list)]
        if not level:
            return True
    return False


def _is_object(value: Any) -> bool:
    return isinstance(value, dict) and _is_shallow(value)


def _list_of(test: Test) -> Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _record(**fields: Test) -> Test:
    return lambda value: isinstance(value, dict) and all(test(value.get(key)) for key, test in fields.items())


_VARIABLE = _record(type=_optional(is_text), size=_optional(is_count), digest=_optional(is_text))
_LOSS = _record(
    name=is_text,
    reason=is_text,
    cell=_optional(lambda value: is_count(value) or is_text(value)),
    source=_optional(is_text),
)
_REPORT: dict[str, Test] = {
    "carried": _list_of(is_text),
    "not_carried": _list_of(_LOSS),
    "notices": _list_of(is_text),
}
_SAVED: dict[str, Test] = {
    **_REPORT,
    "format": is_count,
    "python": lambda value: is_text(value) or _list_of(is_count)(value),
    "chunks": _list_of(is_chunk),
    "bytes": is_count,
    "variables": lambda value: isinstance(value, dict) and all(map(_VARIABLE, value.values())),
    "execution_count": _optional(is_count),
    "modules": _optional(lambda value: isinstance(value, list | dict) and all(map(is_text, value))),
}
_PACKAGE = _record(name=is_text, version=_optional(is_text), chunks=_optional(_list_of(is_chunk)))
FILE: dict[str, Test] = {
    "path": is_path,
    "kind": lambda value: value in ("file", "link", "folder"),
    "mode": lambda value: is_count(value) and value <= 0o177777,
    "size": is_count,
    "mtime_ns": lambda value: type(value) is int and abs(value) < 1 << 63,
    "chunks": _list_of(is_chunk),
    "target": _optional(_is_path_text),
}
MANIFEST: dict[str, Test] = {
    "id": is_id,
    "name": is_name,
    "created": _is_time,
    "workspace": _is_path_text,
    "kind": lambda value: value in ("named", "safety", "autosave"),
    "notebook": _is_path_text,
    "provider": is_text,
    "python": is_text,
    "untrusted": lambda value: isinstance(value, bool),
    "variables": _optional(lambda value: isinstance(value, dict)),
    "files": _optional(lambda value: isinstance(value, list)),
    "written": _list_of(is_path),
    "skipped_files": _list_of(lambda value: is_text(value) or _is_object(value)),
    "packages": _list_of(lambda value: _PACKAGE(value) and _is_shallow(value)),
    "note": _is_object,
    "bytes_total": is_count,
}


def check_report(report: Any) -> None:
    _check_fields(report, _REPORT, "the report")


def check_saved(saved: Any) -> None:
    _check_fields(saved, _SAVED, "its variables")
    require(_is_shallow(saved), "its variables are nested too deeply")


def check_manifest(document: dict[str, Any]) -> None:
    _check_fields(document, MANIFEST, "its manifest")
    if document["variables"] is not None:
        check_saved(document["variables"])
    _check_files(document["files"] or [])


def _check_fields(value: Any, fields: dict[str, Test], what: str) -> None:
    require(isinstance(value, dict), f"there is no object for {what}")
    for key, test in fields.items():
        if key not in value or not test(value[key]):
            raise ShapeError(f"'{key}' in {what} is missing or not valid")


def _problem_of_file(entry: dict[str, Any]) -> str | None:
    for key, test in FILE.items():
        if key not in entry or not test(entry[key]):
            return "is not a plain path inside the workspace" if key == "path" else f"has no valid '{key}'"
    count = len(entry["chunks"])
    if entry["kind"] == "file" and not count <= entry["size"] <= count * CHUNK_SIZE:
        return "has the wrong size"
    return "is a link without a target" if entry["kind"] == "link" and not entry["target"] else None


def _check_files(files: list[Any]) -> None:
    kinds: dict[str, str] = {}
    for entry in files:
        require(isinstance(entry, dict) and is_text(entry.get("path")), "a file has no path")
        if problem := "is listed twice" if entry["path"] in kinds else _problem_of_file(entry):
            raise ShapeError(f"{entry['path'][:200]!r} {problem}")
        kinds[entry["path"]] = entry["kind"]
    for folder in {path.rpartition("/")[0] for path in kinds}:
        while folder:
            require(
                kinds.get(folder, "folder") == "folder", f"{folder[:200]!r} is not a folder, yet has files"
            )
            folder = folder.rpartition("/")[0]
