"""Saves and loads variables inside the kernel, to and from the sandbox's own packs."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import traceback
from collections.abc import Sequence
from typing import Any

from fabric_kernel.agent.chunks.backlog import Backlog
from fabric_kernel.agent.chunks.shelf import Shelf
from fabric_kernel.common import state
from fabric_kernel.common.chunks.addresses import (
    NO_FINGERPRINT,
    THREADS,
    Data,
    address,
    cut,
    fingerprint,
    in_parallel,
    is_intact,
)
from fabric_kernel.common.chunks.buffers import fill, pieces_for
from fabric_kernel.common.chunks.packs import Location, PackReader, PackWriter
from fabric_kernel.common.chunks.progress import VARIABLE, Meter
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.requests import chunks as chunks_requests
from fabric_kernel.common.shell.context import Context

_WORTH_SHARING = 4
"""With fewer chunks than this, a buffer is not shared out among threads."""


class OverLimitError(Exception):
    """The variables take more bytes than a save may write."""


class _Sink:
    def __init__(self, shelf: Shelf, writers: list[PackWriter], meter: Meter, limit: float) -> None:
        """There is a writer for each thread, since writes to one file take turns."""
        self._shelf, self._idle, self._meter = shelf, writers, meter
        self._written: set[str] = set()
        self._room = limit
        self.backlog = Backlog(writers[-1])

    def put(self, data: Data) -> list[str]:
        self._room -= len(data)
        if self._room < 0:
            raise OverLimitError
        if len(pieces := cut(data)) < _WORTH_SHARING:
            return [self._put(piece, self.backlog) for piece in pieces]
        return in_parallel(self._put_at_once, pieces)

    def _put_at_once(self, piece: memoryview) -> str:
        # Held throughout, a writer stays with its thread, and so neighbouring chunks share a pack.
        packs = self._idle.pop()
        try:
            return self._put(piece, packs)
        finally:
            self._idle.append(packs)

    def _put(self, piece: memoryview, packs: PackWriter | Backlog) -> str:
        self._meter.add(len(piece))
        if known := self._shelf.by_fingerprint.get(fingerprint(piece)):
            return known
        # A thread of the user's may be changing the buffer, and a chunk must be what its address says.
        data = bytes(piece)
        chunk = address(data)
        if chunk not in self._shelf.locations and chunk not in self._written:
            self._written.add(chunk)  # First, or another thread would write its twin meanwhile.
            packs.add(chunk, fingerprint(data), data)
        return chunk


class _Source:
    def __init__(self, shelf: Shelf, meter: Meter) -> None:
        self._shelf, self._meter = shelf, meter

    def read_into(self, chunks: Sequence[str], buffer: memoryview) -> None:
        locations = [self._shelf.locations[chunk] for chunk in chunks]
        if (pieces := pieces_for(locations, buffer)) is None:
            raise AgentError("The saved variables have the wrong size. Use another snapshot.", "snapshot")
        with PackReader.of(self._shelf.folder) as packs:
            in_parallel(
                functools.partial(self._fill, packs), list(zip(chunks, locations, pieces, strict=True))
            )

    def _fill(self, packs: PackReader, job: tuple[str, Location, memoryview]) -> None:
        chunk, location, piece = job
        with contextlib.suppress(FileNotFoundError):  # Another thread has found it damaged.
            fill(piece, packs, location)
        if not is_intact(piece, chunk, location.fingerprint):
            self._shelf.remove(location.pack)
            raise AgentError("The saved variables were damaged on the sandbox's disk. Try again.", "snapshot")
        if location.fingerprint == NO_FINGERPRINT and (mark := fingerprint(piece)) != NO_FINGERPRINT:
            self._shelf.by_fingerprint[mark] = chunk
        self._meter.add(location.size)


@chunks_requests.save_variables.handler
def save_variables(context: Context, names: list[str] | None) -> dict[str, Any]:
    try:
        return save_within(context, names, math.inf)
    except OSError as error:
        # A full disk is a reason to leave a machine, so it must not prevent that.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not (
            overflow := _shelf_of(context.layout).overflow
        ):
            raise
    return save_within(context, names, math.inf, overflow)


def save_within(context: Context, names: list[str] | None, limit: float, folder: str = "") -> dict[str, Any]:
    shelf = _refreshed_shelf(context)
    try:
        with contextlib.ExitStack() as stack:
            writers = [stack.enter_context(PackWriter(folder or shelf.folder)) for _ in range(THREADS)]
            sink = _Sink(shelf, writers, Meter(context.progress), limit)
            stack.callback(sink.backlog.drop)
            saved = state.save(context.shell, sink, names)
            sink.backlog.finish()
            return saved
    except BaseException as error:
        _let_go_of_buffers(error)
        raise


@chunks_requests.load_variables.handler
def load_variables(context: Context, saved: dict[str, Any], replace: bool) -> dict[str, Any]:
    shelf = _refreshed_shelf(context)
    if not all(chunk in shelf.locations for chunk in saved["chunks"]):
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


_shelf_of = functools.cache(Shelf.of)


def _refreshed_shelf(context: Context) -> Shelf:
    shelf = _shelf_of(context.layout)
    shelf.refresh()
    return shelf
