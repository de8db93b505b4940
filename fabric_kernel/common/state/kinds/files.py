"""Files, opened again where they were and never truncated."""

from __future__ import annotations

import codecs
import contextlib
import gc
import io
import os
import stat
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from fabric_kernel.common import fork
from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds.instances import attribute_steps, new_instance
from fabric_kernel.common.state.kinds.layouts import is_written_in_python
from fabric_kernel.common.state.recipes import Recipe, Unmovable, builder, call, call_method, reducer
from fabric_kernel.common.state.storage import CHUNK, Data, Stream

NEWLINES = ("", "\n", "\r", "\r\n")


def _path_of(file: Any) -> str | None:
    """Where an open file is now, whichever folder its name was relative to."""
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode) and file.name != os.devnull:
        raise Unmovable("a pipe or a device, which belongs to its machine")
    for path in (os.path.realpath(f"/proc/self/fd/{file.fileno()}"), file.name):
        with contextlib.suppress(OSError):
            if not isinstance(path, int) and os.path.samestat(os.stat(path), status):
                return os.fsdecode(os.path.abspath(path))
    return None


def _read_at(descriptor: int, position: int) -> bytes:
    if hasattr(os, "pread"):
        return os.pread(descriptor, CHUNK, position)
    with open(descriptor, "rb", buffering=0, closefd=False) as file:  # Windows.
        before = file.tell()
        try:
            file.seek(position)
            return file.read(CHUNK)
        finally:
            file.seek(before)


def _content(saving: Saving, descriptor: int) -> Data:
    stream, position = Stream(saving.store), 0
    while block := _read_at(descriptor, position):
        stream.write(block)
        position += len(block)
    return stream.finish()


@builder
def reopened(
    loading: Loading, path: str | None, name: Any, mode: str, position: int, content: Data | None
) -> Any:
    def keep_content(_: Any, flags: int) -> int:
        if path and (content is None or os.path.exists(path)):
            return os.open(path, flags & ~(os.O_TRUNC | os.O_EXCL | os.O_CREAT))
        with tempfile.TemporaryFile() as file:
            file.write(loading.fetcher.read(content or b""))
            return os.dup(file.fileno())

    try:
        file = io.FileIO(os.devnull, mode, opener=keep_content)
    except FileNotFoundError:
        raise Unmovable(f"it is the open file {path}, which is not here") from None
    file.name = file.fileno() if isinstance(name, int) else name
    file.seek(position)
    return file


@builder
def closed_file(name: Any, mode: str, encoding: str | None) -> Any:
    raw = io.FileIO(os.devnull, mode.replace("x", "w").replace("t", ""))
    raw.name = name
    file: Any = (
        io.BufferedRandom(raw)
        if "+" in mode
        else (io.BufferedReader if "r" in mode else io.BufferedWriter)(raw)
    )
    if encoding:
        file = io.TextIOWrapper(file, encoding)
        file.mode = mode
    file.close()
    return file


def _closed(file: Any) -> Recipe:
    name, mode = "", "r"
    # Some compressed files won't tell once they are closed.
    with contextlib.suppress(ValueError):
        mode = getattr(file, "mode", mode)
        name = getattr(file, "name", name)
    return Recipe(closed_file, name, mode if isinstance(mode, str) else "r", getattr(file, "encoding", None))


@reducer("_io.FileIO")
def _raw(saving: Saving, file: io.FileIO) -> Recipe:
    if file.closed:
        return _closed(file)
    path = _path_of(file)
    is_temporary = path is None or (
        path.startswith(fork.temporary_folder() + os.sep) and not saving.session.holds(path)
    )
    content = (
        _content(saving, file.fileno())
        if is_temporary and file.readable() and (file.writable() or not path)
        else None
    )
    if path is None and content is None:
        raise Unmovable(f"the open file {file.name}, which has been deleted")
    return Recipe(reopened, path, file.name, file.mode, 0 if path == os.devnull else file.tell(), content)


@builder
def finish_writing(file: Any, offset: int, tail: bytes) -> None:
    """Add what the kernel had yet to flush when it was saved, unless the file has it by now."""
    if offset <= (size := os.fstat(file.fileno()).st_size) < offset + len(tail):
        position = os.lseek(descriptor := file.fileno(), 0, os.SEEK_CUR)  # Windows has no `pwrite`.
        os.lseek(descriptor, size, os.SEEK_SET)
        os.write(descriptor, tail[size - offset :])
        os.lseek(descriptor, position, os.SEEK_SET)


def _flush(file: Any) -> list[Any]:
    """A copy of the kernel must not write to the file, so it gets a step with the unwritten bytes."""
    if not file.writable():
        return []
    raw = getattr(getattr(file, "buffer", file), "raw", None)
    if not (fork.is_copy and isinstance(raw, io.FileIO)):
        file.flush()
        return []
    descriptor, start = raw.fileno(), raw.tell()
    real, stand_in = os.dup(descriptor), os.memfd_create("unwritten")
    try:
        os.dup2(stand_in, descriptor)
        raw.seek(start)
        file.flush()
        os.lseek(real, raw.tell(), os.SEEK_SET)
        tail = os.pread(stand_in, max(0, os.fstat(stand_in).st_size - start), start)
    finally:
        os.dup2(real, descriptor)
        os.close(real)
        os.close(stand_in)
    return [(finish_writing, start, tail)] if tail else []


@reducer("_io.BufferedReader", "_io.BufferedWriter", "_io.BufferedRandom")
def _buffered(saving: Saving, file: Any) -> Recipe:
    if file.closed:
        return _closed(file)
    if not file.seekable():
        raise Unmovable("a pipe or a stream, which belongs to its machine")
    return Recipe(call, type(file), file.raw, steps=[*_flush(file), (call_method, "seek", file.tell())])


def _uninterrupted(work: Callable[[], None]) -> None:
    """Signal handlers run only in the main thread, so another always finishes what it began."""
    worker = threading.Thread(target=work)
    worker.start()
    try:
        worker.join()
    finally:
        worker.join()


def _find_place_in_loop(file: Any) -> None:
    """`next(file)` disables `tell`. Reading past the text decoded so far, then back, enables it again."""
    buffer, overhead = file.buffer, len("".encode(file.encoding))
    decoded_to = buffer.tell()
    ahead = buffer.read(CHUNK)
    buffer.seek(decoded_to)
    if file.errors not in ("strict", "surrogateescape") or "\n".encode(file.encoding)[overhead:] != b"\n":
        raise Unmovable(f"a {file.encoding} file in the middle of a loop, where its position is unknown")
    # Text that can't be decoded must fail now, before anything has moved.
    ahead = ahead.lstrip(bytes(range(0x80, 0xC0)))
    codecs.getincrementaldecoder(file.encoding)(file.errors).decode(ahead)

    def go_there_and_back() -> None:
        file.flush()
        lines = []
        while buffer.tell() == decoded_to and (line := file.readline()):
            lines.append(line)
        position = file.tell() & (2**64 - 1)
        for line in reversed(lines):
            buffer.seek(max(position - 2, 0))
            was_translated = buffer.read(2) == b"\r\n" and line.endswith("\n") and not line.endswith("\r\n")
            position -= len(line.encode(file.encoding, file.errors)) - overhead + was_translated
        file.seek(position)

    _uninterrupted(go_there_and_back)


def _newline(file: Any) -> str | None:
    """No attribute tells this argument of `open`, but the file holds it, next after its encoding."""
    texts = [held for held in gc.get_referents(file) if type(held) is str]
    return texts[1] if len(texts) > 2 and texts[1] in NEWLINES else None


@builder
def text_file(buffer: Any, encoding: str, errors: str, newline: Any, by_line: bool, position: int) -> Any:
    file = io.TextIOWrapper(buffer, encoding, errors, newline, by_line)
    file.seek(position)
    return file


@reducer("_io.TextIOWrapper")
def _text(saving: Saving, file: Any) -> Recipe:
    if file.closed:
        return _closed(file)
    if not file.seekable():
        raise Unmovable("a pipe or a stream, which belongs to its machine")
    unwritten = _flush(file) if fork.is_copy else []
    try:
        position = file.tell()
    except OSError:
        _find_place_in_loop(file)
        position = file.tell()
    settings = file.encoding, file.errors, _newline(file), file.line_buffering, position
    return Recipe(text_file, file.buffer, *settings, steps=[*unwritten, *attribute_steps(saving, file)])


@builder
def decompressing(kind: Any, packed: Any, position: int) -> Any:
    packed.seek(0)
    file = kind(fileobj=packed, mode="rb") if kind.__name__ == "GzipFile" else kind(packed)
    file.seek(position)
    return file


@reducer("_io.BytesIO", "_io.StringIO", "gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile")
def _other_file(saving: Saving, file: Any) -> Recipe | None:
    if not file.closed:
        if isinstance(file, io.BytesIO | io.StringIO):
            return None
        if not file.readable():
            raise Unmovable("a compressed file that is being written; close it first")
        packed = getattr(file, "fileobj", None) or file._fp
        return Recipe(decompressing, type(file), packed, file.tell())
    if isinstance(file, io.BytesIO | io.StringIO):
        return Recipe(call, type(file), steps=[(call_method, "close")])
    return Recipe(closed_file, getattr(file, "__dict__", {}).get("name", ""), "rb", None)


@reducer("tempfile._TemporaryFileWrapper")
def _named_temporary(saving: Saving, wrapper: Any) -> Recipe:
    return Recipe(call, type(wrapper), wrapper.file, wrapper.name, False)


@reducer("zipfile.ZipInfo")
def _archive_member(saving: Saving, member: Any) -> Recipe:
    # The constructor fills the slots that only a newer Python has.
    return Recipe(call, type(member), steps=attribute_steps(saving, member))


@reducer("codecs.StreamReaderWriter", "codecs.StreamReader", "codecs.StreamWriter", subclasses=True)
def _codec_stream(saving: Saving, stream: Any) -> Recipe | None:
    if not all(map(is_written_in_python, type(stream).__mro__[:-1])):
        return None
    return Recipe(new_instance, type(stream), steps=attribute_steps(saving, stream))
