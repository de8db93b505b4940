"""Files as a stream of blocks, each compressed alone, so that packing, sending and unpacking overlap.

A block is one byte that names its coding, and in that coding a line of JSON and the pieces that it lists.
"""

from __future__ import annotations

import importlib.util
import json
import os
import zlib
from collections.abc import Iterable, Iterator

from fabric_kernel.common.packages.archive import Member

PLAIN, DEFLATE, XZ = b"p", b"d", b"x"
_BLOCK_BYTES = 2 << 20


def has_xz() -> bool:
    """A Python that was built without liblzma lacks it."""
    return importlib.util.find_spec("_lzma") is not None


def cut(members: Iterable[Member]) -> Iterator[bytes]:
    """The blocks' contents, not yet compressed."""
    listed: list[tuple[str, bool, int, int]] = []
    data = bytearray()
    for member in members:
        with member.open() as file:
            while True:
                offset, piece = file.tell(), file.read(_BLOCK_BYTES - len(data))
                listed.append((member.name, member.executable, offset, len(piece)))
                data += piece
                if len(data) < _BLOCK_BYTES:
                    break
                yield json.dumps(listed).encode() + b"\n" + data
                listed, data = [], bytearray()
    if listed:
        yield json.dumps(listed).encode() + b"\n" + data


def encode(content: bytes, coding: bytes) -> bytes:
    if coding == XZ:
        import lzma

        return XZ + lzma.compress(content, preset=0, check=lzma.CHECK_CRC32)
    return coding + (zlib.compress(content, 4) if coding == DEFLATE else content)


def write(block: bytes, prefix: str) -> None:
    """Blocks must be written in the order in which they were cut."""
    coding, content = block[:1], block[1:]
    if coding == XZ:
        import lzma

        content = lzma.decompress(content)
    elif coding == DEFLATE:
        content = zlib.decompress(content)
    start, view = content.index(b"\n") + 1, memoryview(content)
    for name, executable, offset, size in json.loads(content[:start]):
        os.makedirs(os.path.dirname(path := os.path.join(prefix, name)), exist_ok=True)
        with open(path, "ab" if offset else "wb") as file:
            file.write(view[start : start + size])
        if executable:
            os.chmod(path, 0o755)
        start += size
