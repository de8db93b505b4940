"""Writes a stream of files below one folder. Nothing in the stream is trusted."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fabric_kernel.common.chunks.addresses import Data
from fabric_kernel.common.chunks.holdings import Place
from fabric_kernel.common.chunks.pieces import cut, digest_of
from fabric_kernel.common.chunks.records import Inlet, Record
from fabric_kernel.common.chunks.search import Earlier, Search, read_file
from fabric_kernel.common.files.content import PIECE, Content
from fabric_kernel.common.files.databases import DUCKDB_LOG
from fabric_kernel.common.files.draft import Draft
from fabric_kernel.common.files.partials import Partials
from fabric_kernel.common.files.sender import OUTWARD, UNSTEADY, reason_of
from fabric_kernel.common.files.stamps import Stamp, malformed, parse_stamp
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.files.tree import Tree, check_path
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.common.wire.frames import ProtocolError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
IN_USE = "a process holds the other copy open for writing"
CONFLICT_MARK = ".sandbox-conflict"


class Item(NamedTuple):
    path: str
    stamp: Stamp | None
    """The sender's. None says that the path is gone."""
    target: str | None
    expected: Stamp | None
    size: int = 0
    """The number of bytes that follow. For a database it may differ from the stamp's."""
    unfinished: bool = False
    """A process is still writing it, so it may only add to the version that is here."""
    forced: bool = False
    """A restore has rewound it, so it takes the place even of a file that is open."""


class Outcome(NamedTuple):
    path: str
    stamp: Stamp | None = None
    """The receiver's, now that the path is as it was sent."""
    problem: str | None = None
    conflict: str | None = None
    """Both sides had changed it, and the sandbox's version now has this name."""


class Receiver:
    """Replaces what is there, as `cp` does. Subclasses choose otherwise in `refusal` and `place`."""

    def __init__(self, tree: Tree, rename: Callable[[str], str] = lambda name: name) -> None:
        """`rename` gives what takes the place of each path's first part."""
        self.tree = tree
        self._rename = rename
        self.bytes = 0
        self._outcomes: list[Outcome] = []
        self._item: Item | None = None
        self._draft: Draft | None = None
        self._left = 0
        self._pieces: list[tuple[bytes, int]] = []
        self._partials = Partials(None)
        self._folder_times: dict[str, int] = {}
        self._folders_placed: set[str] = set()

    async def receive(self, channel: Channel, report: Callable[[list[Outcome]], None]) -> None:
        """What was done is reported even if the rest fails. A full disk raises `OSError`."""
        self._holdings, self._partials = channel.route.in_files, Partials(channel.route.partials)
        inlet = Inlet(Search([self._holdings], read_file, self._earlier_versions))
        try:
            async for message in channel:
                try:
                    await inlet.take(channel, message, self._feed)
                finally:
                    outcomes, self._outcomes = self._outcomes, []
                    report(outcomes)
            if self._left:
                raise malformed("half a file")
            if self._folder_times:
                await in_thread(self._set_folder_times)
        except ProtocolError as error:
            raise malformed("a list of files") from error
        finally:
            self._drop(keep_partial=True)

    def may_compare(self, path: str) -> bool:
        """Whether the sender may learn, piece by piece, how its file differs from the one that is here."""
        return True

    def refusal(self, item: Item) -> str | None:
        """Why the item is not to be written, before any of it is."""
        return None

    def place(self, item: Item, draft: Draft | None) -> Outcome:
        if item.stamp is None:
            raise OSError(errno.ENOENT, "It was deleted meanwhile")
        if draft:
            return Outcome(item.path, draft.commit(item.path))
        self.tree.make_folder(item.path, item.stamp.mode)
        return Outcome(item.path, self.tree.stamp(item.path))

    def hold_draft(self) -> None:
        """Within `place`: the draft is now the caller's to commit or discard."""
        self._draft = None

    def overwrite(self, item: Item, draft: Draft | None, present: Stamp | None) -> Outcome:
        """Like `place`, but also deletes, replaces one kind of thing with another, and spares open files."""
        if draft and present and present.modified >= draft.stamp.modified:
            # Tools such as autoreload and make only notice a time that has moved forward.
            draft.stamp = draft.stamp._replace(modified=present.modified + 1000)
        may_be_open = present is not None or item.path.endswith(DUCKDB_LOG)
        in_use = may_be_open and not item.forced and self.tree.is_being_written(item.path)
        # A file that has only grown stays the same file, for all who hold it open or link to it.
        if draft and present and (present.size or in_use):
            shared = self._shared_start(item, draft, present)
            if shared is not None and (stamp := draft.append_to(item.path, present, shared)):
                return Outcome(item.path, stamp)
        if in_use:
            return Outcome(item.path, problem=IN_USE)
        if item.unfinished and present and present.size:
            return Outcome(item.path, problem=UNSTEADY)
        if present and (item.stamp is None or item.stamp.is_folder != present.is_folder):
            self.tree.remove(item.path)
        if item.stamp is None:
            return Outcome(item.path)
        return Receiver.place(self, item, draft)

    def is_same(self, item: Item, draft: Draft | None, present: Stamp | None) -> bool:
        """Whether the path already holds what was sent."""
        if item.stamp is None or present is None:
            return item.stamp is present
        if draft is None:
            return present.is_folder
        if item.target is not None:
            return present.is_link and self.tree.read_link(item.path) == item.target
        return self._shared_start(item, draft, present) == item.size

    def _shared_start(self, item: Item, draft: Draft, present: Stamp) -> int | None:
        """The size of the file that is here, if what was sent begins with all of it."""
        if item.target is not None or not present.is_file:
            return None
        with contextlib.suppress(PermissionError), Content(self.tree, item.path) as old:
            if old.size > item.size or (old.is_database and old.size < item.size):
                return None
            draft.seal()
            with self.tree.open(draft.path, settle=False)[0] as new:
                while (piece := old.read()) == new.read(len(piece)):
                    if not piece:
                        return old.size
        return None

    def conflict_name(self, path: str) -> str:
        folder, name = posixpath.split(path)
        stem, suffix = posixpath.splitext(name)
        stem = os.fsencode(stem)[:200].decode(errors="ignore")
        marks = (f"{CONFLICT_MARK}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
        names = (posixpath.join(folder, stem + mark + suffix) for mark in marks)
        return next(name for name in names if self.tree.stamp(name) is None)

    def _path_here(self, name: Any) -> str:
        first, slash, rest = check_path(name).partition("/")
        return self._rename(first) + slash + rest

    def _absolute(self, path: str) -> str:
        return os.path.join(self.tree.root, path)

    def _earlier_versions(self, name: str) -> Iterator[Earlier]:
        path = self._path_here(name)
        if partial := self._partials.of(self._absolute(path)):
            yield Earlier(0, _pieces_of(partial))
        with contextlib.suppress(OSError):  # Writing the file meets the same fault, and reports it.
            if (stamp := self.tree.stamp(path)) and stamp.is_file and self.may_compare(path):
                yield Earlier(stamp.size, _pieces_of(self._absolute(path), self.tree, path))

    def _feed(self, records: list[Record]) -> None:
        for header, data, digest, *_ in records:
            if "path" in header or "problem" in header:
                header["path"] = self._path_here(header.get("path"))
            if "problem" in header:
                self._drop()
                self._left = 0
                problem = str(header["problem"])[:200]
                self._outcomes.append(Outcome(header["path"], problem=problem))
                continue
            if ("path" in header) == bool(self._left):
                raise malformed("a file in the wrong order")
            if not self._left:
                item = self._item = _parse(header)
                self._left = item.size
                if item.stamp and item.stamp.is_folder and type(header.get("modified")) is int:
                    self._note_folder_time(item.path, header["modified"])
            self._left -= len(data)
            if self._left < 0:
                raise malformed("more of a file than its size")
            if self._item:
                if digest:
                    self._pieces.append((digest, self._item.size - self._left - len(data)))
                self._step(self._item, data, first="path" in header)
        self._holdings.save()

    def _note_folder_time(self, path: str, modified: int) -> None:
        """A folder gets its time last, since each file that is written into it changes that."""
        with contextlib.suppress(OSError):  # Writing the folder meets the same fault, and reports it.
            self._folder_times[path] = max(modified, self.tree.folder_time(path) or modified)

    def _set_folder_times(self) -> None:
        for path, modified in self._folder_times.items():
            if path in self._folders_placed:
                self.tree.set_folder_time(path, modified)

    def _step(self, item: Item, data: Data, first: bool) -> None:
        try:
            if first and (problem := self._begin(item)):
                self._end(Outcome(item.path, problem=problem))
                return
            if self._draft and data:
                self._draft.write(data)
                self.bytes += len(data)
            if not self._left:
                self._end(self.place(item, self._draft))
        except OSError as error:
            if error.errno in DISK_FULL:
                self._drop()
                self._partials.remove()
                raise
            self._end(Outcome(item.path, problem=reason_of(error)))

    def _begin(self, item: Item) -> str | None:
        if problem := self.refusal(item):
            return problem
        self.tree.check_spelling(item.path)
        if item.target is not None and self.tree.inner_target(item.path, item.target) != item.target:
            return OUTWARD
        if item.stamp and not item.stamp.is_folder:
            self._draft = Draft(self.tree, item.path, item.stamp, item.target)
            if partial := self._partials.new_name(self._absolute(item.path), item.size):
                self._draft.also_name(partial)
        return None

    def _end(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        if outcome.stamp and outcome.stamp.is_folder:
            self._folders_placed.add(outcome.path)
        if self._pieces and not outcome.problem:
            path = self._absolute(outcome.path)
            self._partials.remove(path)
            for digest, offset in self._pieces:
                self._holdings.note(digest, (path, offset))
        self._drop()

    def _drop(self, *, keep_partial: bool = False) -> None:
        if self._draft:
            self._draft.discard(keep_partial=keep_partial)
        self._item = self._draft = None
        self._pieces = []


def _pieces_of(absolute: str, tree: Tree | None = None, path: str = "") -> Iterator[tuple[bytes, Place]]:
    """With `tree`, the file is opened as its `path`, so that no link is followed."""
    offset = 0
    with tree.open(path, settle=False)[0] if tree else open(absolute, "rb") as file:
        for piece in cut(iter(lambda: file.read(PIECE), b"")):
            yield digest_of(piece), (absolute, offset)
            offset += len(piece)


def _parse(header: dict[str, Any]) -> Item:
    stamp, target = parse_stamp(header.get("stamp")), header.get("target")
    if stamp and stamp.is_link:
        if type(target) is not str or not 0 < len(target) < 4096:
            raise malformed("a link")
        check_path(target.replace("/", "_") + "_")
    elif target is not None or (stamp and not stamp.is_file and not stamp.is_folder):
        raise malformed("a kind of file")
    size = header.get("size", stamp.size) if stamp and stamp.is_file else 0
    if type(size) is not int or size < 0:
        raise malformed("a file's size")
    expected, flags = parse_stamp(header.get("expected")), ("unfinished" in header, "forced" in header)
    return Item(header["path"], stamp, target, expected, size, *flags)
