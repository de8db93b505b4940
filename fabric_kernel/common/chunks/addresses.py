"""Cuts data into chunks and names them, on several cores."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, TypeVar

try:
    from xxhash import xxh3_128_digest
except ImportError:
    xxh3_128_digest = None  # type: ignore[assignment]

CHUNK_SIZE = 256 << 10
NO_FINGERPRINT = bytes(16)

THREADS = min(4, os.cpu_count() or 1)
_ITEMS_PER_THREAD = 2
_LONGEST_RUN = 32

Data = bytes | bytearray | memoryview
Item = TypeVar("Item")
Result = TypeVar("Result")


def address(data: Data) -> str:
    return hashlib.sha256(data).hexdigest()


def fingerprint(data: Data) -> bytes:
    """Many times faster than `address`, but forgeable: it only tells that a chunk is unchanged."""
    return NO_FINGERPRINT if xxh3_128_digest is None else xxh3_128_digest(data)


def is_intact(data: Data, chunk: str, known_fingerprint: bytes) -> bool:
    """Finds accidental damage as cheaply as it can."""
    if known_fingerprint != NO_FINGERPRINT and fingerprint(data) == known_fingerprint:
        return True
    return address(data) == chunk


def byte_view(data: Data) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def cut(data: Data) -> list[memoryview]:
    view = byte_view(data)
    return [view[start : start + CHUNK_SIZE] for start in range(0, len(view), CHUNK_SIZE)]


def _runs(count: int) -> list[range]:
    """Split the items into runs that get shorter, so that the threads finish together."""
    runs, start = [], 0
    while left := count - start:
        runs.append(range(start, start + min(_LONGEST_RUN, 1 + left // (2 * THREADS))))
        start = runs[-1].stop
    return runs


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Like `map`, for work that releases the GIL. An error or an interrupt stops it within one item.

    Each thread takes a run of neighbours. Taking turns, they would all fault in the same huge page.
    """
    results: list[Any] = [None] * len(items)
    pending = iter(_runs(len(items)))
    failures: list[BaseException] = []

    def drain() -> None:
        try:
            for number in chain.from_iterable(pending):
                if failures:
                    break
                results[number] = work(items[number])
        except BaseException as error:
            failures.append(error)

    def assist(at_work: threading.Lock) -> None:
        with at_work:
            drain()

    def wait_for_helpers() -> None:
        # Not `join`: after an interrupt in it, or in `start`, it doesn't wait.
        for at_work in helpers:
            with at_work:
                pass

    helpers = [threading.Lock() for _ in range(min(THREADS, len(items) // _ITEMS_PER_THREAD) - 1)]
    try:
        for at_work in helpers:
            try:
                threading.Thread(target=assist, args=[at_work], name="fabric-chunks", daemon=True).start()
            except RuntimeError:  # The sandbox's limit on processes is reached.
                break
        drain()
        wait_for_helpers()
    except BaseException as interrupt:
        failures.insert(0, interrupt)
        wait_for_helpers()
    items = ()  # A helper that starts late finds no work, and must not keep the user's buffers alive.
    if failures:
        try:
            raise failures[0]
        finally:
            del failures[1:]
            failures[0] = KeyboardInterrupt()  # No cycle may keep views of the user's buffers alive.
    return results
