"""Checks what a sandbox says and sends about saved variables. None of it is trusted."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta

from fabric_kernel.common.chunks.addresses import CHUNK_SIZE, NO_FINGERPRINT
from fabric_kernel.common.chunks.packs import Location
from fabric_kernel.common.chunks.progress import BYTES
from fabric_kernel.common.chunks.transfer import Located
from fabric_kernel.common.wire.frames import ProtocolError
from fabric_kernel.errors import SnapshotError
from fabric_kernel.snapshots import shapes

_Locations = list[tuple[str, shapes.Count, Annotated[int, Meta(ge=0, le=CHUNK_SIZE)]]]


def expect(condition: bool, otherwise: str) -> None:
    if not condition:
        raise _bad_answer(otherwise)


def checked(answer: Any, shape: Any) -> Any:
    try:
        shapes.check(answer, shape)
    except shapes.ShapeError as error:
        raise _bad_answer(f"a bad answer: {error}") from error
    return answer


def locations_of(chunks: list[str], answer: Any) -> list[Located]:
    """Where the sandbox says that each of these is. The packs' names may be any text."""
    expect(len(checked(answer, _Locations)) == len(chunks), "a list of the wrong length")
    return [
        (chunk, Location(pack, offset, size, NO_FINGERPRINT))
        for chunk, (pack, offset, size) in zip(chunks, answer, strict=True)
    ]


def byte_count(line: bytes) -> int:
    """0 for any other line of progress."""
    return int(line[1:20]) if line.startswith(BYTES.encode()) and line[1:20].isdigit() else 0


@contextlib.contextmanager
def understood() -> Iterator[None]:
    try:
        yield
    except ProtocolError as error:
        raise _bad_answer(str(error)) from error


def _bad_answer(what: str) -> SnapshotError:
    return SnapshotError(f"The sandbox gave {what}. Try again, or go on in a new sandbox.")
