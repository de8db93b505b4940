"""A snapshot as one file: a header line, the manifest, then each chunk after its size."""

from __future__ import annotations

import re
from typing import IO

from fabric_kernel.common.chunks.addresses import CHUNK_SIZE, address
from fabric_kernel.snapshots.manifest import MAX_MANIFEST_BYTES, Manifest, NewerFormatError
from fabric_kernel.snapshots.shapes import ShapeError, require
from fabric_kernel.snapshots.store import Store
from fabric_kernel.snapshots.writer import ChunkWriter

MAGIC = b"fabric-snapshot "
_VERSION = 1


def write(store: Store, manifest: Manifest, file: IO[bytes]) -> None:
    document = manifest.encode()
    file.write(MAGIC + f"{_VERSION} {len(document)} {address(document)}\n".encode() + document)
    for data in store.read(manifest.chunks()):
        file.writelines((len(data).to_bytes(4, "big"), data))


def read(file: IO[bytes], writer: ChunkWriter) -> Manifest:
    """The file must hold every chunk itself: it can't borrow those of other snapshots by naming them."""
    line = file.readline(200).removeprefix(MAGIC)
    if (version := re.match(rb"\d+", line)) and int(version[0]) > _VERSION:
        raise NewerFormatError
    if not (header := re.fullmatch(rb"%d (\d+) ([0-9a-f]{64})\n" % _VERSION, line)):
        raise ShapeError("its first line is not valid")
    document = _take(file, int(header[1]), MAX_MANIFEST_BYTES)
    manifest = Manifest.decode(document)
    require(address(document) == header[2].decode(), "its manifest does not match its hash")
    chunks = manifest.chunks()
    writer.reserve(chunks)
    for chunk in chunks:
        data = _take(file, int.from_bytes(_take(file, 4, 4), "big"), CHUNK_SIZE)
        require(writer.accept(chunk, data), "some of its data does not match its hash")
    require(not file.read(1), "something follows its end")
    return manifest


def _take(file: IO[bytes], size: int, limit: int) -> bytes:
    require(size <= limit, "a size in it is over the limit")
    data = file.read(size)
    require(len(data) == size, "it is cut short")
    return data
