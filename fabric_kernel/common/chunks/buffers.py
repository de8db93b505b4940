"""Fills a variable's memory from packs."""

from __future__ import annotations

from collections.abc import Sequence

from fabric_kernel.common.chunks.addresses import Data, byte_view
from fabric_kernel.common.chunks.packs import Location, PackReader

try:
    import ctypes
except ImportError:
    ctypes = None  # type: ignore[assignment]

_PAGE = 4096
_SLOW_SHIFTS = range(1, 32)


def pieces_for(locations: Sequence[Location], buffer: Data) -> list[memoryview] | None:
    """The part of the buffer that each chunk fills, or None unless the chunks fill it exactly."""
    view, start, pieces = byte_view(buffer), 0, []
    for location in locations:
        pieces.append(view[start : start + location.size])
        start += location.size
    return pieces if start == len(view) else None


def fill(piece: memoryview, packs: PackReader, location: Location) -> None:
    """Read a chunk into `piece`, unchecked, without holding the GIL while waiting for disk or memory."""
    # AMD's cores copy at a quarter of their speed to an address just past the source's within a page,
    # and malloc starts every large block 16 bytes into one. Two copies are then quicker than one.
    start = ctypes.addressof(ctypes.c_char.from_buffer(piece)) if ctypes and piece else location.offset
    if (start - location.offset) % _PAGE in _SLOW_SHIFTS:
        data = packs.read(location)
        ctypes.memmove(start, data, min(len(data), len(piece)))
    else:
        packs.read_into(location, piece)
