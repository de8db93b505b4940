"""Saves and loads variables inside the kernel, to and from the sandbox's own packs."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Sequence
from typing import Any

from fabric_kernel.agent import state
from fabric_kernel.agent.chunks.hashing import (
    NO_FINGERPRINT,
    THREADS,
    Data,
    address,
    byte_view,
    cut,
    fingerprint,
    in_parallel,
    is_intact,
)
from fabric_kernel.agent.chunks.packs import PackReader, PackWriter
from fabric_kernel.agent.chunks.progress import VARIABLE, Meter
from fabric_kernel.agent.chunks.shelf import Shelf
from fabric_kernel.agent.errors import AgentError
from fabric_kernel.agent.kernel.operations import Context

_STEP = 256


class _Sink:
    def __init__(self, shelf: Shelf, writers: list[PackWriter], meter: Meter) -> None:
        """There is a writer for each thread, since writes to one file take turns."""
        self._shelf, self._idle, self._meter = shelf, writers, meter
        self._written: set[str] = set()

    def put(self, data: Data) -> list[str]:
        pieces, chunks = cut(data), []
        for start in range(0, len(pieces), _STEP):
            step = pieces[start : start + _STEP]
            chunks += in_parallel(self._put, step)
            self._meter.add(sum(map(len, step)))
        return chunks

    def _put(self, piece: memoryview) -> str:
        mark = fingerprint(piece)
        if known := self._shelf.by_fingerprint.get(mark):
            return known
        # A thread of the user's may be changing the buffer, and a chunk must be what its address says.
        data = bytes(piece)
        chunk = address(data)
        if chunk not in self._shelf.places and chunk not in self._written:
            packs = self._idle.pop()
            try:
                packs.add(chunk, fingerprint(data), data)
            finally:
                self._idle.append(packs)
            self._written.add(chunk)
        return chunk


class _Source:
    def __init__(self, shelf: Shelf, meter: Meter) -> None:
        self._shelf, self._meter = shelf, meter

    def read_into(self, chunks: Sequence[str], buffer: memoryview) -> None:
        view, start, jobs = byte_view(buffer), 0, []
        for chunk in chunks:
            size = self._shelf.places[chunk].size
            jobs.append((chunk, view[start : start + size]))
            start += size
        if start != len(view):
            raise AgentError("The saved variables have the wrong size. Use another snapshot.", "snapshot")
        for first in range(0, len(jobs), _STEP):
            with PackReader.of(self._shelf.folder) as packs:
                sizes = in_parallel(functools.partial(self._fill, packs), jobs[first : first + _STEP])
            self._meter.add(sum(sizes))

    def _fill(self, packs: PackReader, job: tuple[str, memoryview]) -> int:
        chunk, piece = job
        place = self._shelf.places[chunk]
        with contextlib.suppress(FileNotFoundError):  # Another thread has found it damaged.
            packs.read_into(place, piece)
        if not is_intact(piece, chunk, place.fingerprint):
            self._shelf.remove(place.pack)
            raise AgentError("The saved variables were damaged on the sandbox's disk. Try again.", "snapshot")
        if place.fingerprint == NO_FINGERPRINT and (mark := fingerprint(piece)) != NO_FINGERPRINT:
            self._shelf.by_fingerprint[mark] = chunk
        return place.size


def save(context: Context, names: list[str] | None) -> dict[str, Any]:
    """If it is cancelled, the next save finds what this one wrote."""
    shelf = _refreshed_shelf(context)
    try:
        with contextlib.ExitStack() as stack:
            writers = [stack.enter_context(PackWriter(shelf.folder)) for _ in range(THREADS)]
            return state.save(context.shell, _Sink(shelf, writers, Meter(context.progress)), names)
    except BaseException as error:
        _let_go_of_buffers(error)
        raise


def load(context: Context, saved: dict[str, Any], replace: bool) -> dict[str, Any]:
    shelf = _refreshed_shelf(context)
    if not all(chunk in shelf.places for chunk in saved["chunks"]):
        raise AgentError("The sandbox no longer has these variables. Restore a snapshot.", "snapshot")
    source = _Source(shelf, Meter(context.progress))

    def announce(name: str) -> None:
        context.progress(f"{VARIABLE}{name}")

    return state.load(context.shell, saved, source, replace=replace, on_variable=announce)


def _let_go_of_buffers(error: BaseException | None) -> None:
    """Views in a traceback would stop the next cell from resizing a bytearray or an array."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__


_shelf_in = functools.cache(Shelf)


def _refreshed_shelf(context: Context) -> Shelf:
    shelf = _shelf_in(context.layout.private)
    shelf.refresh()
    return shelf
