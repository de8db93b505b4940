"""Turns files into one stream of records, so that no file costs a round trip.

A file's first record has its path. It goes on in records without one, until its size is reached or a record
names a problem with it.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from fabric_kernel.common.chunks.records import Outlet, Record
from fabric_kernel.common.files.content import Content
from fabric_kernel.common.files.databases import DUCKDB_LOG
from fabric_kernel.common.files.open_files import SentOpen
from fabric_kernel.common.files.stamps import Stamp, malformed
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.common.wire.frames import ProtocolError

OUTWARD = "it is a link that leads outside"
UNSTEADY = "it is still being written"
CREDENTIALS = "it holds credentials"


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
    forced: bool = False
    """It replaces the other end's version even if a process holds that open."""


class Sender:
    def __init__(
        self,
        *,
        steady_only: bool = False,
        whole_only: bool = False,
        withholds: Callable[[str, bytes], bool] = lambda path, start: False,
        on_progress: Callable[[int], None] = lambda size: None,
    ) -> None:
        """With `steady_only`, a file that changes while it is read is dropped.

        With `whole_only`, one that is open for writing may only add to the other end's version.
        """
        self.open_files: dict[str, SentOpen] = {}
        """The files that a process held open for writing."""
        self._whole_only = whole_only
        self.stamps: dict[str, Stamp | None] = {}
        """By name, the version that was sent."""
        self.bytes = 0
        self._steady_only, self._withholds, self._on_progress = steady_only, withholds, on_progress

    async def send(
        self,
        channel: Channel,
        sources: Iterable[Source],
        on_reply: Callable[[bytes], None] = lambda message: None,
    ) -> None:
        self._route, self._outlet = channel.route, Outlet(channel.route)

        def records() -> Generator[Record, None, None]:
            for source in sources:
                yield from self._records(source)
            self._route.in_files.save()

        def count(size: int) -> None:
            self.bytes += size
            self._on_progress(self.bytes)

        try:
            await self._outlet.send(channel, records(), count, on_reply)
        except ProtocolError as error:
            raise malformed("an answer") from error

    def _records(self, source: Source) -> Iterator[Record]:
        tree, path = source.tree, source.path
        header: dict[str, Any] = {"path": source.name}
        if source.expected:
            header["expected"] = source.expected
        if source.forced:
            header["forced"] = True
        try:
            if self._whole_only and path.endswith(DUCKDB_LOG) and tree.is_being_written(path):
                self.open_files[source.name] = SentOpen()
                raise OSError(0, UNSTEADY)
            # Once its case has changed, the old name still leads to it on some disks.
            is_renamed = source.expected and not source.seen and tree.spellings.is_taken(path)
            stamp = None if is_renamed else source.seen or tree.stamp(path)
            self.stamps[source.name] = header["stamp"] = stamp
            if stamp and stamp.is_link:
                target = tree.inner_target(path, tree.read_link(path), source.top)
                header.update({"problem": OUTWARD} if target is None else {"target": target})
            elif stamp and stamp.is_folder:
                header["modified"] = tree.folder_time(path)
            elif stamp:
                yield from self._file_records(source, header)
                return
        except OSError as error:
            header = {"path": source.name, "problem": reason_of(error)}
        yield Record(header)

    def _file_records(self, source: Source, header: dict[str, Any]) -> Iterator[Record]:
        with Content(source.tree, source.path) as content:
            stamp = self.stamps[source.name] = header["stamp"] = content.stamp
            if content.size != stamp.size:
                header["size"] = content.size
            hashed = None
            # What is read of a database is whole, whoever has it open.
            if not content.is_database and source.tree.writers.hold(content.file.fileno()):
                self.open_files[source.name], hashed = SentOpen(), hashlib.sha256()
                if self._whole_only:
                    header["unfinished"] = True
                    if source.expected and content.size < source.expected.size:
                        raise OSError(0, UNSTEADY)
            path, offset = os.path.join(source.tree.root, source.path), 0
            blocks = self._blocks(source, content)
            for data, digest in self._outlet.pieces(blocks, is_update=source.expected is not None):
                if hashed:
                    hashed.update(data)
                if digest:
                    self._route.in_files.note(digest, (path, offset))
                yield Record({} if offset else header, data, digest, offset, source.name)
                offset += len(data)
            if hashed:
                self.open_files[source.name] = SentOpen(stamp, hashed.hexdigest())
            if not offset:
                yield Record(header)

    def _blocks(self, source: Source, content: Content) -> Iterator[bytes]:
        left = content.size
        while True:
            data = content.read()
            if left == content.size and self._withholds(source.path, data):
                raise OSError(0, CREDENTIALS)
            left -= len(data)
            if (left and not data) or (
                (self._steady_only or content.is_database) and not content.is_steady()
            ):
                raise OSError(0, UNSTEADY)
            if data:
                yield data
            if not left:
                return


def reason_of(error: OSError) -> str:
    return (error.strerror or type(error).__name__).lower()
