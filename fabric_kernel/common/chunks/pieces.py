"""Cuts a stream where its content says, so that an insertion changes only the pieces around it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator

from fabric_kernel.common.chunks.addresses import Data

SMALLEST, LARGEST = 40 << 10, 128 << 10
DIGEST_SIZE = 16

# A rolling hash in a Python loop would manage 10 MB/s. One multiplication and a few shifts of a large
# integer give the same: each byte of the result depends on the `_REACH` bytes before it.
_FACTOR = 0x9E3779B97F4A7C1
_SHIFTS = (8 * 11 + 3, 8 * 29 + 5, 8 * 67 + 1, 8 * 149 + 6)
_REACH = 288
_STEP = 4096
_find_mark = re.compile(rb"\xa7[\x50-\x57]").search  # Once in 8 KiB.


def digest_of(data: Data) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_SIZE]


class Cutter:
    def __init__(self) -> None:
        self._rest = b""

    def feed(self, block: bytes) -> Iterator[bytes]:
        data, start = self._rest + block, 0
        while len(data) - start >= LARGEST:
            end = _end_of_piece(data, start)
            yield data[start:end]
            start = end
        self._rest = data[start:]

    def finish(self) -> Iterator[bytes]:
        while self._rest:
            end = _end_of_piece(self._rest, 0)
            piece, self._rest = self._rest[:end], self._rest[end:]
            yield piece


def cut(blocks: Iterable[bytes]) -> Iterator[bytes]:
    cutter = Cutter()
    for block in blocks:
        yield from cutter.feed(block)
    yield from cutter.finish()


def _end_of_piece(data: bytes, start: int) -> int:
    last = min(len(data), start + LARGEST)
    for at in range(start + SMALLEST, last, _STEP):
        window = data[at - _REACH : min(last, at + _STEP)]
        mixed = int.from_bytes(window, "little") * _FACTOR
        for shift in _SHIFTS:
            mixed ^= mixed << shift
        if mark := _find_mark(mixed.to_bytes(len(window) + _REACH, "little"), _REACH - 1, len(window)):
            return at - _REACH + mark.end()
    return last
