"""The shapes of manifests and saved variables, which may come from a sandbox or a stranger.

The types only check: callers keep the JSON that they passed, with any keys that only the loader reads.
"""

from __future__ import annotations

import json
import os
import re
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from fabric_kernel.common.chunks.addresses import CHUNK_SIZE
from fabric_kernel.errors import UsageError

MAX_NAME = 200
_MAX_DEPTH = 64
# Parsing takes about 80 bytes a value. A real manifest has a value for every 12 bytes or more.
_FREE_VALUES, _BYTES_PER_VALUE = 1_000_000, 10

_ID = r"\A[0-9a-z][0-9a-z_-]{0,63}\Z"
_NAME = rf"\A[^\0-\x1f\x7f-\x9f\ud800-\udfff]{{0,{MAX_NAME}}}\Z"
# The surrogates that are allowed stand for the bytes of a name that is not UTF-8.
_PATH_TEXT = r"\A[^\0\ud800-\udc7f\udd00-\udfff]{0,4096}\Z"

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Chunk = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Name = Annotated[str, Meta(pattern=_NAME)]
PathText = Annotated[str, Meta(pattern=_PATH_TEXT)]


class ShapeError(ValueError):
    """Its message continues the sentence "The snapshot is damaged: "."""


class _Variable(Struct):
    type: str | None = None
    size: Count | None = None
    digest: str | None = None


class _Loss(Struct):
    name: str
    reason: str
    cell: Count | str | None = None
    source: str | None = None


class LoadReport(Struct):
    carried: list[str]
    not_carried: list[_Loss]
    notices: list[str]


class SavedVariables(LoadReport):
    format: Count
    python: str | list[Count]
    chunks: list[Chunk]
    bytes: Count
    variables: dict[str, _Variable]
    execution_count: Count | None
    modules: list[str] | dict[str, Any] | None


class _Package(Struct):
    name: str
    version: str | None = None
    chunks: list[Chunk] | None = None


class _File(Struct):
    path: PathText
    kind: Literal["file", "link", "folder"]
    mode: Annotated[int, Meta(ge=0, le=0o177777)]
    size: Count
    mtime_ns: Annotated[int, Meta(gt=-(1 << 63), le=(1 << 63) - 1)]
    chunks: list[Chunk]
    target: PathText | None

    def __post_init__(self) -> None:
        count = len(self.chunks)
        _check_path(self.path)
        require(self.kind != "file" or count <= self.size <= count * CHUNK_SIZE, "a file has the wrong size")
        require(self.kind != "link" or self.target, "a link has no target")


class ManifestDocument(Struct):
    id: Annotated[str, Meta(pattern=_ID)]
    name: Name
    created: Name
    workspace: PathText
    kind: Literal["named", "safety", "autosave"]
    notebook: PathText
    provider: str
    python: str
    untrusted: bool
    variables: SavedVariables | None
    files: list[_File] | None
    written: list[PathText]
    skipped_files: list[str | dict[str, Any]]
    packages: list[_Package]
    note: dict[str, Any]
    bytes_total: Count

    def __post_init__(self) -> None:
        datetime.fromisoformat(self.created)
        for path in self.written:
            _check_path(path)
        _check_tree(self.files or [])


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ShapeError(problem)


def check(value: Any, shape: Any) -> None:
    try:
        msgspec.convert(value, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ShapeError(f"it is not valid ({str(error)[:400]})") from None
    # Deeper JSON may parse here and overflow the stack where it is written again.
    nested = [value]
    for _ in range(_MAX_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in nested)
        if not (nested := [inner for group in members for inner in group if isinstance(inner, dict | list)]):
            return
    raise ShapeError("it is nested too deeply")


def check_density(data: bytes) -> None:
    """Refuse, without parsing it, JSON that would take many times its size in memory."""
    values = sum(map(data.count, (b",", b"[", b"{")))
    require(values < _FREE_VALUES + len(data) // _BYTES_PER_VALUE, "its manifest has too many values")


def parse_manifest(data: bytes) -> Any:
    check_density(data)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ShapeError("its manifest is not JSON") from error


def is_id(text: str) -> bool:
    return bool(re.match(_ID, text))


def is_name(text: object) -> bool:
    return isinstance(text, str) and bool(re.match(_NAME, text))


def check_name(name: str) -> None:
    if not is_name(name):
        raise UsageError(f"A snapshot's name is one line of at most {MAX_NAME} characters. Choose another.")


def _check_path(path: str) -> None:
    is_plain = {"", ".", ".."}.isdisjoint(path.split("/")) and not (
        os.name == "nt" and re.search(r"[\\:]", path)
    )
    if not is_plain:
        raise ShapeError(f"{path[:200]!r} is not a plain path inside the workspace")


def _check_tree(files: list[_File]) -> None:
    kinds = {file.path: file.kind for file in files}
    require(len(kinds) == len(files), "a file is listed twice")
    checked = {""}
    for path in kinds:
        while (path := path.rpartition("/")[0]) not in checked:
            require(kinds.get(path, "folder") == "folder", f"{path[:200]!r} is not a folder, yet has files")
            checked.add(path)
