"""What a path looked like, without reading it."""

from __future__ import annotations

import os
import stat
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.files.databases import LOGS, is_companion

Filter = Callable[[str, bool], bool]
"""Takes a relative path, and whether it is a folder."""

MAX_DEPTH = 200
TOO_DEEP = f"it lies {MAX_DEPTH} folders deep or has too long a path, so what it holds is left out"

_LONGEST_FOLDER = 3500
_SECOND = 10**9
_CLOCK_TICK = 11 * 10**6


class Stamp(NamedTuple):
    """Stamps are only ever compared with those from the same machine, so clocks need not agree."""

    mode: int
    size: int = 0
    modified: int = 0
    changed: int = 0

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def is_ordinary(self) -> bool:
        """Not a pipe, a socket or a device."""
        return stat.S_IFMT(self.mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)

    @property
    def may_be_database(self) -> bool:
        """Whether it has the size of a SQLite database, which is made of whole pages."""
        return self.size > 0 and self.size % 512 == 0 and self.is_file

    def hides_content(self, path: str) -> bool:
        """Whether `path`, which has this stamp, is a folder that is too deep to be entered."""
        return self.is_folder and (path.count("/") >= MAX_DEPTH or len(path) > _LONGEST_FOLDER)

    def settle(self) -> None:
        """Wait out the file system's clock tick, within which one more write would leave the same stamp."""
        tick = _CLOCK_TICK if self.changed % _SECOND > len(LOGS) else 2 * _SECOND
        age = time.time_ns() - self.changed
        if -tick < age < tick:
            time.sleep((tick - age) / _SECOND)


def stamp_of(status: os.stat_result) -> Stamp:
    if sys.platform == "win32":
        # Its modes are made up, would let anyone write on Linux, and depend on the call. So does `st_ctime`.
        kind = stat.S_IFMT(status.st_mode)
        if kind == stat.S_IFDIR:
            return Stamp(kind | 0o755)
        return Stamp(kind | status.st_mode & 0o644, status.st_size, status.st_mtime_ns, status.st_mtime_ns)
    if stat.S_ISDIR(status.st_mode):
        return Stamp(status.st_mode)
    return Stamp(status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def with_logs(stamp: Stamp, path: str, dir_fd: int | None = None) -> Stamp:
    """The stamp of the file at `path`, made to change also when the file's SQLite log does."""
    for suffix in LOGS if stamp.may_be_database else ():
        try:
            log = os.lstat(path + suffix, dir_fd=dir_fd)
        except OSError:
            continue
        if log.st_size:
            # One more, so that the log's removal, which commits a transaction, changes the stamp too.
            changed = max(stamp.changed, log.st_ctime_ns) + 1
            stamp = stamp._replace(modified=max(stamp.modified, log.st_mtime_ns), changed=changed)
    return stamp


def parse_stamp(value: Any) -> Stamp | None:
    """A stamp from untrusted JSON. None stands for a path that does not exist."""
    if value is None:
        return None
    if type(value) is list and len(value) == 4 and all(type(n) is int and abs(n) < 1 << 92 for n in value):
        stamp = Stamp(*value)
        if 0 <= stamp.mode < 1 << 16 and 0 <= stamp.size < 1 << 63:
            return stamp
    raise malformed("a file's details")


def malformed(what: str) -> AgentError:
    return AgentError(f"The sandbox sent {what} that Fabric can't accept. Start a new sandbox.", "transfer")


def walk(
    root: str, include: Filter, start: str = "", on_enter: Callable[[str], None] = lambda folder: None
) -> Iterator[tuple[str, Stamp]]:
    """Files, folders and links below `start`, the shallowest first. Links are not followed.

    The companion files of a SQLite database are left out: its own stamp and content stand for them.
    """
    folders = deque([start])
    while folders:
        folder = folders.popleft()
        on_enter(folder)
        prefix = folder + "/" if folder else ""
        try:
            entries = os.scandir(os.path.join(root, folder))
        except OSError:
            continue
        with entries:
            for entry in entries:
                path = prefix + entry.name
                try:
                    if not include(path, entry.is_dir(follow_symlinks=False)) or is_companion(entry.path):
                        continue
                    # The size in Windows's listings lags behind a file that is open.
                    status = os.lstat(entry) if sys.platform == "win32" else entry.stat(follow_symlinks=False)
                    stamp = with_logs(stamp_of(status), entry.path)
                except OSError:
                    continue
                if stamp.is_folder and not stamp.hides_content(path):
                    folders.append(path)
                if stamp.is_ordinary:
                    yield path, stamp


def parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
