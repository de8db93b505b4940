"""Makes a block of bytes small for the link. A sample decides how."""

from __future__ import annotations

import itertools
import operator
import struct
import zlib
from typing import NamedTuple

from fabric_kernel.common.chunks import zstd
from fabric_kernel.common.chunks.addresses import Data
from fabric_kernel.common.wire.frames import ProtocolError

_PLAIN, _DEFLATE, _ZSTD = range(3)
_HEADER = struct.Struct("!BB?BI")
_SAMPLE = 16 << 10
_WORTH_CODING = 0.97
# Values that recur far apart, as rounded ones do, show only in a longer sample. It decides close calls.
_LONG_SAMPLE, _CLOSE_CALL = 128 << 10, 0.7
# Undoing differences takes a Python step for each number, so they must save this share of the block.
_DIFFERENCES_MUST_SAVE = 0.04
_INTEGERS = {4: "i", 8: "q"}


class _Arrangement(NamedTuple):
    """Numbers compress better with their first bytes together, then their second, and so on."""

    width: int = 1
    differences: bool = False
    """Each number is replaced by its step from the one before, which suits times, counters and offsets."""

    def lanes(self, data: bytes, lead: int) -> list[bytes]:
        """The first number begins after `lead` bytes. Raises `struct.error` if a step overflows."""
        if self.differences:
            layout = self._layout(data, lead)
            numbers = layout.unpack_from(data, lead)
            steps = layout.pack(*map(operator.sub, numbers, (0, *numbers)))
            data = data[:lead] + steps + data[lead + layout.size :]
        return [data[lane :: self.width] for lane in range(self.width)]

    def undo(self, data: bytes, lead: int) -> Data:
        if self.width == 1:
            return data
        whole, start = bytearray(len(data)), 0
        for lane in range(self.width):
            end = start + len(range(lane, len(data), self.width))
            whole[lane :: self.width], start = data[start:end], end
        if self.differences:
            layout = self._layout(data, lead)
            layout.pack_into(whole, lead, *itertools.accumulate(layout.unpack_from(whole, lead)))
        return whole

    def _layout(self, data: bytes, lead: int) -> struct.Struct:
        return struct.Struct(f"<{(len(data) - lead) // self.width}{_INTEGERS[self.width]}")


_AS_IT_IS = _Arrangement()
_SHUFFLES = [_Arrangement(width) for width in (8, 4, 2)]
_DIFFERENCES = [_Arrangement(width, differences=True) for width in _INTEGERS]
_ARRANGEMENTS = {_AS_IT_IS, *_SHUFFLES, *_DIFFERENCES}


def plain(data: bytes) -> bytes:
    return _HEADER.pack(_PLAIN, *_AS_IT_IS, 0, len(data)) + data


def encode(data: bytes, offset: int, compressor: zstd.Compressor | None) -> bytes:
    """`offset` is the block's place in its file or buffer, which tells where its numbers begin."""
    lead = -offset % 8
    if (arrangement := _choose(data, lead, compressor)) is None:
        return plain(data)
    try:
        lanes = arrangement.lanes(data, lead)
    except struct.error:
        arrangement = _Arrangement(arrangement.width)
        lanes = arrangement.lanes(data, lead)
    packed = _compress(b"".join(lanes), compressor, 3 if arrangement == _AS_IT_IS else 1)
    if len(packed) >= len(data):
        return plain(data)
    return _HEADER.pack(_ZSTD if compressor else _DEFLATE, *arrangement, lead, len(data)) + packed


def decode(block: Data, limit: int) -> Data:
    """Nothing in `block` is trusted, and it gives at most `limit` bytes."""
    try:
        coding, width, differences, lead, size = _HEADER.unpack_from(block)
        arrangement, packed = _Arrangement(width, differences), memoryview(block)[_HEADER.size :]
        if size <= limit and coding == _PLAIN and len(packed) == size:
            return packed
        if 0 < size <= limit and arrangement in _ARRANGEMENTS:
            data = b""
            if coding == _DEFLATE:
                data = zlib.decompressobj().decompress(packed, size)
            elif coding == _ZSTD and (compressor := zstd.find()):
                data = compressor.decompress(packed, size)
            if len(data) == size:
                return arrangement.undo(data, lead)
    except (struct.error, zlib.error):
        pass
    raise ProtocolError("data that can't be read")


def _compress(data: bytes, compressor: zstd.Compressor | None, level: int) -> bytes:
    return compressor.compress(data, level) if compressor else zlib.compress(data, level)


def _choose(data: bytes, lead: int, compressor: zstd.Compressor | None) -> _Arrangement | None:
    """None if the block is not worth compressing."""
    start = lead + (len(data) - _SAMPLE) // 16 * 8
    sample = data[start : start + _SAMPLE]
    if len(data) < 2 * _SAMPLE or (sample.isascii() and b"\0" not in sample):
        return _AS_IT_IS

    def share(arrangement: _Arrangement) -> float:
        try:
            # Lane by lane: in a whole block each is long enough to get a code of its own.
            return sum(len(_compress(lane, compressor, 1)) for lane in arrangement.lanes(sample, 0)) / _SAMPLE
        except struct.error:
            return 1.0

    best, least = _AS_IT_IS, share(_AS_IT_IS)
    shuffled, shuffle = min((share(each), each) for each in _SHUFFLES)
    if least * _CLOSE_CALL < shuffled < least * _WORTH_CODING:
        longer = data[:_LONG_SAMPLE]
        least = min(least, len(_compress(longer, compressor, 3)) / len(longer))
    if shuffled < least * _WORTH_CODING:
        best, least = shuffle, shuffled
    if least > _WORTH_CODING:
        # The sample may be the one dense part of it. zstd passes over noise at the speed of a copy.
        return _AS_IT_IS if compressor else None
    if least > _DIFFERENCES_MUST_SAVE:
        stepped, differences = min((share(each), each) for each in _DIFFERENCES)
        if stepped < least - _DIFFERENCES_MUST_SAVE:
            return differences
    return best
