"""The files-only JSON snapshot of the TypeScript Fabric."""

from __future__ import annotations

import base64
import codecs
import contextlib
import io
import json
import re
import tempfile
import time
from collections.abc import Iterator
from typing import IO

from fabric_kernel.common.chunks.addresses import CHUNK_SIZE
from fabric_kernel.snapshots.json_stream import JsonStream
from fabric_kernel.snapshots.manifest import FileEntry, Manifest
from fabric_kernel.snapshots.shapes import ShapeError, is_name, require
from fabric_kernel.snapshots.store import Store
from fabric_kernel.snapshots.writer import ChunkWriter

MAX_FILES = 1_000_000

_BLOCK = 4 * CHUNK_SIZE
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_json(head: bytes) -> bool:
    return head.decode(_encoding(head), errors="replace").lstrip().startswith("{")


def write(store: Store, manifest: Manifest, file: IO[bytes]) -> None:
    head = {
        "id": manifest.id,
        "timestamp": re.sub(r"\+00:00$", "Z", manifest.created),
        "workspacePath": str(manifest.workspace),
        "metadata": {"name": manifest.label, "provider": manifest.provider},
    }
    file.write(json.dumps(head)[:-1].encode() + b', "files": [')
    for number, entry in enumerate(entry for entry in manifest.files or () if entry.kind == "file"):
        file.write(b'%s\n{"path": %s, ' % (b"," if number else b"", json.dumps(entry.path).encode()))
        file.writelines(_content(store, entry))
    file.write(b"\n]}\n")


def read(file: IO[bytes], writer: ChunkWriter, store: Store) -> Manifest:
    encoding = _encoding(file.read(4))
    file.seek(0)
    manifest, root = Manifest(), ""
    with io.TextIOWrapper(file, encoding, newline="") as text:
        stream = JsonStream(text)
        for key in stream.members():
            if key == "files":
                manifest.files = []
                for _ in stream.items():
                    require(len(manifest.files) < MAX_FILES, f"it has over {MAX_FILES:,} files")
                    with tempfile.SpooledTemporaryFile(_BLOCK, dir=str(store.folder)) as spool:
                        manifest.files.append(_read_file(stream, writer, spool))
            elif key == "workspacePath" and stream.peek() == '"':
                root = stream.string()
            elif key == "metadata" and stream.peek() == "{":
                manifest.name = _read_name(stream)
            else:
                stream.skip()
        require(not stream.peek(), "something follows its end")
    require(manifest.files is not None, "it has no list of files")
    for entry in manifest.files or ():
        entry.path = _relative(entry.path, root)
    return manifest


def _encoding(head: bytes) -> str:
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _content(store: Store, entry: FileEntry) -> Iterator[bytes]:
    if entry.size <= CHUNK_SIZE:
        with contextlib.suppress(UnicodeDecodeError):
            text = b"".join(store.read(entry.chunks)).decode()
            if "\0" not in text:
                yield b'"encoding": "utf8", "content": %s}' % json.dumps(text).encode()
                return
    yield b'"encoding": "base64", "content": "'
    rest = b""
    for data in store.read(entry.chunks):
        rest += data
        whole = len(rest) - len(rest) % 3
        yield base64.b64encode(rest[:whole])
        rest = rest[whole:]
    yield base64.b64encode(rest) + b'"}'


def _read_name(stream: JsonStream) -> str:
    name = ""
    for key in stream.members():
        if key == "name" and stream.peek() == '"':
            name = stream.string()
        else:
            stream.skip()
    return name if is_name(name) else ""


def _read_file(stream: JsonStream, writer: ChunkWriter, spool: IO[bytes]) -> FileEntry:
    """The content waits in `spool`, because its encoding may be told after it."""
    fields: dict[str, str] = {}
    for key in stream.members():
        require(key not in fields, f"a file has '{key}' twice")
        if key == "content":
            fields[key] = ""
            for piece in stream.pieces():
                spool.write((piece if piece.isascii() else _LONE_SURROGATE.sub("\ufffd", piece)).encode())
        elif key in ("path", "encoding"):
            fields[key] = stream.string()
        else:
            stream.skip()
    require("path" in fields and "content" in fields, "a file lacks its path or its content")
    entry = FileEntry(fields["path"], size=spool.tell(), mtime_ns=time.time_ns())
    encoding = fields.get("encoding", "utf8")
    require(encoding in ("utf8", "utf-8", "base64"), f"{entry.path[:200]!r} has an unknown encoding")
    if encoding == "base64":
        try:
            entry.size = _decode_in_place(spool)
        except ValueError as error:
            raise ShapeError(f"the content of {entry.path[:200]!r} is not base64") from error
    spool.seek(0)
    entry.chunks = writer.put_file(spool)
    return entry


def _decode_in_place(spool: IO[bytes]) -> int:
    """Takes what Node takes: wrapped lines, the URL-safe letters and missing padding."""
    read_to, written_to, rest, more = 0, 0, b"", True
    while more:
        spool.seek(read_to)
        block = spool.read(_BLOCK)
        read_to, more = spool.tell(), bool(block)
        rest += block.translate(_URL_SAFE, b" \t\r\n") if more else b"=" * (-len(rest) % 4)
        whole = len(rest) - len(rest) % 4
        spool.seek(written_to)
        written_to += spool.write(base64.b64decode(rest[:whole], validate=True))
        rest = rest[whole:]
    spool.truncate(written_to)
    return written_to


def _relative(path: str, root: str) -> str:
    """Local snapshots have relative paths, and cloud ones absolute. What is outside stays absolute."""
    if re.match(r"[A-Za-z]:\\", root):
        path, root = path.replace("\\", "/"), root.replace("\\", "/")
    if root and re.match("/|[A-Za-z]:/", path):
        path = path.removeprefix(root.rstrip("/") + "/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    return "/" * path.startswith("/") + "/".join(parts)
