"""What a snapshot holds, and its JSON form."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from fabric_kernel.snapshots import shapes

FORMAT = 1
MAX_MANIFEST_BYTES = 256 << 20

Kind = Literal["named", "safety", "autosave"]


class NewerFormatError(shapes.ShapeError):
    """A later release of Fabric wrote this."""


def new_id() -> str:
    return os.urandom(6).hex()


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass(slots=True)
class FileEntry:
    path: str
    """Relative to the workspace, with forward slashes."""
    kind: Literal["file", "link", "folder"] = "file"
    mode: int = 0o644
    size: int = 0
    mtime_ns: int = 0
    chunks: list[str] = field(default_factory=list)
    target: str | None = None
    """Where a link points. It may be anywhere."""


_FILE_KEYS = [each.name for each in fields(FileEntry)]


class Summary(NamedTuple):
    name: str
    """The id, for a snapshot that has no name or whose name its notebook used again."""
    id: str
    created: str
    kind: str
    bytes: int
    provider: str
    note: dict[str, Any]
    notebook: str

    def is_older_than(self, moment: float) -> bool:
        return datetime.fromisoformat(self.created).timestamp() < moment


@dataclass
class Manifest:
    id: str = field(default_factory=new_id)
    name: str = ""
    created: str = field(default_factory=now)
    """ISO 8601."""
    workspace: str = ""
    kind: Kind = "named"
    notebook: str = ""
    provider: str = ""
    python: str = ""
    untrusted: bool = False
    """The state has been in an isolated sandbox, or was imported."""
    variables: dict[str, Any] | None = None
    files: list[FileEntry] | None = None
    written: list[str] = field(default_factory=list)
    """The paths that cells wrote."""
    skipped_files: list[Any] = field(default_factory=list)
    packages: list[dict[str, Any]] = field(default_factory=list)
    note: dict[str, Any] = field(default_factory=dict)
    """`cell`, and for an autosave `kernel_id`, `connection` and `target`.

    Under `irreplaceable`, the paths of files that no limit may evict.
    """
    bytes_total: int = 0
    """Of variables and files. `Store.add` fills it in if it is 0."""

    @property
    def label(self) -> str:
        return self.name or self.id

    @property
    def kept_as(self) -> str | None:
        """If its variables are only on its target's machine, their name there."""
        return self.note.get("kept_as") if self.kind == "autosave" and self.variables is None else None

    def chunks(self) -> list[str]:
        """Every chunk that it refers to, once."""
        lists = [entry.chunks for entry in self.files or ()]
        lists += [holder.get("chunks") or [] for holder in (self.variables or {}, *self.packages)]
        return list(dict.fromkeys(chunk for chunks in lists for chunk in chunks))

    def content_size(self) -> int:
        return (self.variables or {}).get("bytes", 0) + sum(entry.size for entry in self.files or ())

    def check_sizes(self, sizes: dict[str, int]) -> None:
        """Raises `ShapeError` unless `sizes` has each of its chunks, and they add up to its files."""
        shapes.require(all(chunk in sizes for chunk in self.chunks()), "some of its data is missing")
        for entry in self.files or ():
            if entry.kind == "file" and sum(sizes[chunk] for chunk in entry.chunks) != entry.size:
                raise shapes.ShapeError(f"the size of {entry.path[:200]!r} is wrong")

    def encode(self) -> bytes:
        """Raises `ShapeError` rather than write what `decode` would refuse."""
        document = {"format": FORMAT, **vars(self), "workspace": os.fspath(self.workspace)}
        if self.files is not None:
            document["files"] = [{key: getattr(entry, key) for key in _FILE_KEYS} for entry in self.files]
        shapes.check(document, shapes.ManifestDocument)
        data = json.dumps(document, separators=(",", ":")).encode()
        shapes.require(len(data) <= MAX_MANIFEST_BYTES, "its manifest is over 256 MiB")
        shapes.check_density(data)
        return data

    @classmethod
    def decode(cls, data: bytes) -> Manifest:
        """Raises only `ShapeError`."""
        document = shapes.parse_manifest(data)
        version = document.get("format") if isinstance(document, dict) else None
        shapes.require(type(version) is int and version > 0, "its manifest has no format number")
        if document["format"] > FORMAT:
            raise NewerFormatError
        shapes.check(document, shapes.ManifestDocument)
        manifest = cls(**{key: document[key] for key in shapes.ManifestDocument.__struct_fields__})
        if document["files"] is not None:
            manifest.files = [FileEntry(**{key: f[key] for key in _FILE_KEYS}) for f in document["files"]]
        return manifest
