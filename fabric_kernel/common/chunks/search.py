"""Finds offered pieces on this computer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from fabric_kernel.common.chunks.holdings import Holdings, Place
from fabric_kernel.common.chunks.pieces import digest_of
from fabric_kernel.common.chunks.records import Wanted

Read = Callable[[Place, int], bytes]
"""Gives that many bytes from a place, or fewer if it has changed."""

# Cutting is about a hundred times as fast as a home connection.
_MISSED_SHARE = 0.01
_OPEN = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class Earlier(NamedTuple):
    """An earlier version of what is arriving."""

    size: int
    pieces: Iterable[tuple[bytes, Place]]
    """With their digests. It cuts them as it is read."""


class Search:
    """Looks where pieces were when they last crossed. If too many are not there, it cuts earlier versions."""

    def __init__(
        self, holdings: Sequence[Holdings], read: Read, earlier: Callable[[str], Iterable[Earlier]]
    ) -> None:
        self._holdings, self._read, self._earlier = holdings, read, earlier
        self._name: str | None = None
        self._missed = 0
        self._uncut: list[Earlier] = []
        self._places: dict[bytes, Place] = {}

    def __call__(self, name: str, wanted: Wanted) -> list[bytes | None]:
        if name != self._name:
            self._name, self._missed, self._places = name, 0, {}
            self._uncut = sorted(self._earlier(name), key=lambda version: -version.size)
        found = [self._find(*piece) for piece in wanted]
        self._missed += sum(size for (_, size), data in zip(wanted, found, strict=True) if data is None)
        while self._uncut and self._missed > self._uncut[-1].size * _MISSED_SHARE:
            with contextlib.suppress(OSError):  # It has gone, or can't be read.
                self._places.update(self._uncut.pop().pieces)
            found = [data or self._find(*piece) for piece, data in zip(wanted, found, strict=True)]
        return found

    def _find(self, digest: bytes, size: int) -> bytes | None:
        for place in self._candidates(digest):
            with contextlib.suppress(OSError):  # It has gone since.
                if place and digest_of(data := self._read(place, size)) == digest:
                    return data
        return None

    def _candidates(self, digest: bytes) -> Iterator[Place | None]:
        yield self._places.get(digest)
        for holdings in self._holdings:
            yield holdings.find(digest)


def read_file(place: Place, size: int) -> bytes:
    descriptor = os.open(place[0], _OPEN)
    try:
        os.lseek(descriptor, place[1], os.SEEK_SET)
        return os.read(descriptor, size)
    finally:
        os.close(descriptor)
