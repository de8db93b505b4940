"""Bytes on their way to and from the chunk store."""

from __future__ import annotations

import functools
import io
import os
import pickle
from collections.abc import Sequence
from itertools import chain
from typing import Any, Protocol

CHUNK = 256 * 1024
# Anything smaller rides in its record's instructions.
OWN_CHUNK = 16 * 1024
PROTOCOL = 5

# Small data itself, or `[size, *addresses]`.
Data = bytes | list[Any]


class Sink(Protocol):
    def put(self, data: bytes | memoryview) -> list[str]: ...


class Source(Protocol):
    def read_into(self, chunks: list[str], buffer: memoryview) -> None: ...


class StorageFailure(BaseException):
    """Carries the store's own error past the handlers that blame a variable."""

    def __init__(self, error: Exception) -> None:
        self.error = error


STOPS = (KeyboardInterrupt, StorageFailure)


class Stored(list[Any]):
    """`[size, *addresses]`, written to a record as it is."""


class Inline(bytes):
    """Small data, written to a record as it is."""


class Many(list[Any]):
    """Stands for its items among the objects that a pickle refers to."""


class Store:
    """Puts data in a sink, and keeps count of it."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.chunks: list[str] = []
        self.size = 0

    def put(self, data: Any, *, inline: bool = True) -> Data:
        """Stores a contiguous buffer without copying it."""
        view = memoryview(data)
        if inline and view.nbytes < OWN_CHUNK:
            return Inline(view)
        try:
            chunks = self._sink.put(view.cast("B"))
        except Exception as error:
            raise StorageFailure(error) from None
        self.chunks += chunks
        self.size += view.nbytes
        return Stored([view.nbytes, *chunks])

    def take_count(self) -> tuple[list[str], int]:
        count = self.chunks, self.size
        self.chunks, self.size = [], 0
        return count


class Stream:
    """A file that stores as it is written to. Being Python code, it also lets signals in."""

    def __init__(self, store: Store) -> None:
        self._store, self._pending, self._stored = store, bytearray(), Stored([0])

    def write(self, data: Any) -> None:
        view = memoryview(data)
        for start in range(0, len(view), CHUNK):
            self._pending += view[start : start + CHUNK]
            if len(self._pending) >= CHUNK:
                self._put(self._pending[:CHUNK])
                del self._pending[:CHUNK]

    def finish(self, *, inline: bool = True) -> Data:
        if inline and not self._stored[0] and len(self._pending) < OWN_CHUNK:
            return Inline(self._pending)
        if self._pending:
            self._put(self._pending)
        return self._stored

    def _put(self, data: bytearray) -> None:
        self._stored += self._store.put(data, inline=False)[1:]
        self._stored[0] += len(data)


def put_constants(store: Store, value: Any, *, inline: bool = True) -> Data:
    """Stores a tree of built-in values. Equal trees give equal bytes, as there is no memo."""
    stream = Stream(store)
    pickler = pickle.Pickler(stream, PROTOCOL)
    pickler.fast = True
    pickler.dump(value)
    return stream.finish(inline=inline)


def seed_memo(pickler: pickle.Pickler, seeds: list[Any]) -> None:
    """Has the pickler refer to these objects by their places in the list."""
    memo = dict(zip(map(id, seeds), enumerate(seeds), strict=True))
    # The next number is the memo's length, so one that is listed twice must count twice.
    spares = [object() for _ in range(len(seeds) - len(memo))]
    pickler.memo = memo | {id(spare): (0, spare) for spare in spares} if spares else memo


def as_constant(data: Data) -> Data:
    return bytes(memoryview(data)) if isinstance(data, bytes) else list(data)


def size_of(data: Data) -> int:
    return len(data) if isinstance(data, bytes) else data[0]


def _spellings_of(folders: Sequence[str]) -> list[str]:
    """A folder on Windows is written with either slash, and its drive in either case."""
    found = [folder for folder in folders if folder[-1:] not in "/\\"]  # Everything is in a root.
    for folder in [folder for folder in found if not folder.startswith("/")]:
        for start in (folder[0].upper(), folder[0].lower()):
            found += [start + folder[1:], start + folder[1:].replace("\\", "/")]
    return list(dict.fromkeys(found))


class Fetcher:
    """Reads stored data, moving text that is a path in the old workspace to the new one."""

    def __init__(self, source: Source, old_folders: Sequence[str], folder: str) -> None:
        self._source, self._folder = source, folder
        self.old_folders = [] if folder in old_folders else _spellings_of(old_folders)

    def read_into(self, data: Data, buffer: Any) -> None:
        if not size_of(data):
            return
        with memoryview(buffer) as whole, whole.cast("B") as view:
            if isinstance(data, bytes):
                view[:] = data
                return
            try:
                self._source.read_into(data[1:], view)
            except Exception as error:
                raise StorageFailure(error) from None

    def read(self, data: Data) -> bytes:
        if isinstance(data, bytes):
            return data
        # The one way to fill a bytes object in place.
        file = io.BytesIO()
        file.seek(data[0] - 1)
        file.write(b"\0")
        self.read_into(data, file.getbuffer())
        return file.getvalue()

    def rebase(self, text: str) -> str:
        for old in self.old_folders:
            if text.startswith(old) and "\n" not in text:
                rest = text[len(old) :] if old.startswith("/") else text[len(old) :].replace("\\", "/")
                if rest[:1] in ("", "/"):
                    return self._folder + rest.replace("/", os.sep)
        return text

    def unpickle(self, data: Data, outside: Sequence[Any] = ()) -> Any:
        """`outside` are the objects that the pickler's memo began with."""
        seeds = chain.from_iterable(each if type(each) is Many else [each] for each in outside)
        return self.unpickler(data, list(seeds)).load()

    def unpickler(
        self, data: Data, outside: Sequence[Any], kind: type[RebasingUnpickler] | None = None
    ) -> Any:
        stream = self.read(data)
        has_paths = any(old.encode(errors="surrogatepass") in stream for old in self.old_folders)
        remember = pickle.NONE + pickle.BINPERSID + pickle.MEMOIZE + pickle.POP
        file = io.BytesIO(remember * len(outside) + stream)
        unpickler: Any = (kind or (RebasingUnpickler if has_paths else _Unpickler))(file)
        unpickler.persistent_load, unpickler.rebase = functools.partial(next, iter(outside)), self.rebase
        unpickler.file = file
        return unpickler


class _Unpickler(pickle.Unpickler):
    """Unlike its parent, it takes attributes."""


def _rebasing(load_text: Any) -> Any:
    def load(unpickler: Any) -> None:
        load_text(unpickler)
        unpickler.stack[-1] = unpickler.rebase(unpickler.stack[-1])

    return load


class RebasingUnpickler(pickle._Unpickler):
    dispatch = pickle._Unpickler.dispatch | {
        code[0]: _rebasing(pickle._Unpickler.dispatch[code[0]])
        for code in (pickle.SHORT_BINUNICODE, pickle.BINUNICODE)
    }
