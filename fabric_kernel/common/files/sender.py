"""Turns files into one stream of messages, so that no file costs a round trip.

A message is a JSON list of records, then one run of bytes for each. A file that does not fit goes on in
records without a path, until its size is reached or a record names a problem with it.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from fabric_kernel.common.files.stamps import Stamp, stamp_of
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.common.wire import frames
from fabric_kernel.common.wire.channel import Channel

OUTWARD = "it is a link that leads outside"
UNSTEADY = "it is still being written"
CREDENTIALS = "it holds credentials"

_PIECE = 1 << 20
_RECORDS = 250

Record = tuple[dict[str, Any], bytes]


class Source(NamedTuple):
    tree: Tree
    path: str
    name: str
    """What the other end calls it."""
    expected: Stamp | None = None
    """The other end's version that this one is meant to replace."""
    top: str = ""
    """The folder that links must stay in."""
    seen: Stamp | None = None
    """From a moment ago, which saves looking again."""


class Sender:
    def __init__(
        self,
        *,
        steady_only: bool = False,
        withholds: Callable[[str, bytes], bool] = lambda path, start: False,
        on_progress: Callable[[int], None] = lambda size: None,
    ) -> None:
        """With `steady_only`, a file that changes while it is read is dropped."""
        self.stamps: dict[str, Stamp | None] = {}
        """By name, the version that was sent."""
        self.bytes = 0
        self._steady_only, self._withholds, self._on_progress = steady_only, withholds, on_progress

    async def send(self, channel: Channel, sources: Iterable[Source]) -> None:
        messages = self._messages(sources)
        try:
            while message := await in_thread(next, messages, b""):
                await channel.send(message)
                self._on_progress(self.bytes)
        finally:
            messages.close()

    def _messages(self, sources: Iterable[Source]) -> Generator[bytes, None, None]:
        records: list[Record] = []
        size = 0
        for source in sources:
            for record in self._records(source):
                records.append(record)
                size += len(record[1])
                if size >= _PIECE or len(records) >= _RECORDS:
                    yield _pack(records)
                    records, size = [], 0
        if records:
            yield _pack(records)

    def _records(self, source: Source) -> Iterator[Record]:
        tree, path = source.tree, source.path
        header: dict[str, Any] = {"path": source.name}
        if source.expected:
            header["expected"] = source.expected
        try:
            stamp = self.stamps[source.name] = header["stamp"] = source.seen or tree.stamp(path)
            if stamp and stamp.is_link:
                target = tree.inner_target(path, tree.read_link(path), source.top)
                header.update({"problem": OUTWARD} if target is None else {"target": target})
            elif stamp and not stamp.is_folder:
                yield from self._file_records(source, header)
                return
        except OSError as error:
            header = {"path": source.name, "problem": reason_of(error)}
        yield header, b""

    def _file_records(self, source: Source, header: dict[str, Any]) -> Iterator[Record]:
        file, stamp = source.tree.open(source.path)
        with file:
            self.stamps[source.name] = header["stamp"] = stamp
            left = stamp.size
            while True:
                data = file.read(min(left, _PIECE))
                if "path" in header and self._withholds(source.path, data):
                    yield {"path": source.name, "problem": CREDENTIALS}, b""
                    return
                left -= len(data)
                if (left and not data) or (self._steady_only and stamp_of(os.fstat(file.fileno())) != stamp):
                    yield {"path": source.name, "problem": UNSTEADY}, b""
                    return
                self.bytes += len(data)
                yield header, data
                if not left:
                    return
                header = {}


def reason_of(error: OSError) -> str:
    return (error.strerror or type(error).__name__).lower()


def _pack(records: list[Record]) -> bytes:
    headers = json.dumps([header for header, _ in records], separators=(",", ":"))
    return frames.pack([headers.encode(), *(data for _, data in records)])
