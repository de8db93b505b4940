"""Reads and writes below one folder, and never through a link."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import posixpath
import re
import stat
from typing import Any, BinaryIO

from fabric_kernel.common.files.credentials import JUDGED_BYTES
from fabric_kernel.common.files.databases import COMPANIONS, DUCKDB_LOG, is_companion
from fabric_kernel.common.files.rules import DRAFT_PREFIX
from fabric_kernel.common.files.spelling import OTHER_SPELLING, Spellings
from fabric_kernel.common.files.stamps import MAX_DEPTH, Stamp, malformed, stamp_of, with_logs
from fabric_kernel.common.files.writers import Writers

# With descriptors, a sandbox that shares the folder can't swap in a link between a check and its use.
_BY_DESCRIPTOR = os.open in os.supports_dir_fd
NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
_FOLDER = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0)
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_NOT_ON_WINDOWS = re.compile(r'[\\:<>"|?*\0-\x1f]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)
_BAD_PATH = re.compile(r"\0|(?:^|/)\.{0,2}(?:/|\Z)|[\ud800-\udc7f\udd00-\udfff]")


def check_path(path: Any) -> str:
    """`path` if it is a plain relative path, which can't lead up or out."""
    if type(path) is not str or len(path) > 4096 or path.count("/") > MAX_DEPTH or _BAD_PATH.search(path):
        raise malformed("a path")
    return path


class Tree:
    """For one thread at a time. Use it in a `with` block."""

    def __init__(self, root: str) -> None:
        self.root = os.path.realpath(root)
        self.writers = Writers()
        self.spellings = Spellings(self.root)
        self.parted_links: list[str] = []
        """The files that were replaced while hard links gave them other names."""
        self._root = os.open(self.root, _FOLDER) if _BY_DESCRIPTOR else None
        self._open: tuple[str, int] | None = None
        token = os.urandom(4).hex()
        self._draft_names = (f"{DRAFT_PREFIX}{token}{number}" for number in itertools.count())

    def __enter__(self) -> Tree:
        return self

    def __exit__(self, *_: object) -> None:
        self._leave()
        if self._root is not None:
            os.close(self._root)

    def locate(self, path: str, create: bool = False) -> tuple[str, int | None]:
        """The name and `dir_fd` that reach `path`, valid until the next call. `create` makes its folders."""
        folder, _, name = path.rpartition("/")
        if self._root is None:
            return self._checked(path, create), None
        if not folder:
            return name, self._root
        if self._open is None or self._open[0] != folder:
            self._leave()
            self._open = folder, self._enter(os.dup(self._root), folder, create)
        return name, self._open[1]

    def stamp(self, path: str) -> Stamp | None:
        """None only if the path is not there: what can't be examined raises."""
        try:
            name, folder = self.locate(path)
            return with_logs(stamp_of(os.lstat(name, dir_fd=folder)), name, folder)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise

    def open(self, path: str, settle: bool = True) -> tuple[BinaryIO, Stamp]:
        """A regular file and its stamp. With `settle`, any later write will change the stamp."""
        name, folder = self.locate(path)
        descriptor = os.open(name, os.O_RDONLY | NO_FOLLOW | getattr(os, "O_NONBLOCK", 0), dir_fd=folder)
        stamp = with_logs(stamp_of(os.fstat(descriptor)), name, folder)
        if not stamp.is_file:
            os.close(descriptor)
            raise OSError(errno.EINVAL, "Not a regular file")
        if settle:
            stamp.settle()
        return open(descriptor, "rb", buffering=0), stamp

    def check_spelling(self, path: str) -> None:
        """Raises if writing or removing `path` would strike a file of another name."""
        if self.spellings.is_taken(path):
            raise OSError(errno.EEXIST, OTHER_SPELLING)

    def is_being_written(self, path: str) -> bool:
        """Whether a process holds the file open for writing, or the DuckDB database whose log it is."""
        for each in {path, path.removesuffix(DUCKDB_LOG)}:
            with contextlib.suppress(OSError), self.open(each, settle=False)[0] as file:  # It is no file.
                if self.writers.hold(file.fileno()):
                    return True
        return False

    def folder_time(self, path: str) -> int | None:
        """When the folder's list of names last changed, in nanoseconds. None if it is no folder."""
        if not ((stamp := self.stamp(path)) and stamp.is_folder):
            return None
        name, folder = self.locate(path)
        return os.lstat(name, dir_fd=folder).st_mtime_ns

    def set_folder_time(self, path: str, modified: int) -> None:
        # It is another user's, the time is out of range, or the system can't promise to follow no link.
        with contextlib.suppress(OSError, OverflowError, NotImplementedError):
            name, folder = self.locate(path)
            os.utime(name, ns=(modified, modified), dir_fd=folder, follow_symlinks=False)

    def companions(self, path: str) -> list[str]:
        """The suffixes of the files that belong to the SQLite database at `path`."""
        full = os.path.join(self.root, path)
        return [end for end in COMPANIONS if os.path.isfile(full + end) and is_companion(full + end)]

    def start_of(self, path: str) -> bytes:
        with self.open(path)[0] as file:
            return file.read(JUDGED_BYTES)

    def read_link(self, path: str) -> str:
        name, folder = self.locate(path)
        return os.readlink(name, dir_fd=folder)

    def inner_target(self, path: str, target: str, top: str = "") -> str | None:
        """`target` of a link at `path` in a form that holds in any copy of `top`; None if it leads out."""
        folder, top = os.path.dirname(os.path.join(self.root, path)), os.path.join(self.root, top, "")
        real = os.path.realpath(os.path.join(folder, target))
        if not os.path.join(real, "").startswith(top):
            return None
        climbs = target.split("/").count("..")
        plain = not os.path.isabs(target) and posixpath.normpath(target) == target
        if plain and climbs <= os.path.join(folder, "")[len(top) :].count(os.sep):
            return target
        return os.path.relpath(real, folder).replace(os.sep, "/")

    def make_folder(self, path: str, mode: int) -> None:
        name, folder = self.locate(path, create=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=folder)
        if folder is not None:
            descriptor = os.open(name, _FOLDER | NO_FOLLOW, dir_fd=folder)
            try:
                # A shared folder's set-group-id bit is the user's, and stays.
                set_mode(descriptor, mode & 0o777 | 0o700 | os.fstat(descriptor).st_mode & stat.S_ISGID)
            finally:
                os.close(descriptor)

    def remove(self, path: str) -> bool:
        """Remove a file, a link or an empty folder. False for a folder that still holds something."""
        stamp = self.stamp(path)
        if stamp is None:
            return True
        self._drop_bytecode(path + "/" if stamp.is_folder else path)
        companions = self.companions(path) if stamp.may_be_database else []
        name, folder = self.locate(path)
        try:
            for suffix in ("", *companions):
                (os.rmdir if stamp.is_folder else os.unlink)(name + suffix, dir_fd=folder)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        return True

    def move(self, path: str, new_path: str) -> None:
        """Rename a file, with its companions if it is a database."""
        for suffix in ("", *self.companions(path)):
            self.rename(path + suffix, new_path + suffix)
        self._drop_bytecode(path)
        self._drop_bytecode(new_path)

    def rename(self, path: str, new_path: str) -> None:
        name, folder = self.locate(path)
        parent, _, new_name = new_path.rpartition("/")
        if folder is not None and parent == path.rpartition("/")[0]:
            os.replace(name, new_name, src_dir_fd=folder, dst_dir_fd=folder)
            return
        folder = None if folder is None else os.dup(folder)
        try:
            new_name, new_folder = self.locate(new_path, create=True)
            os.replace(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder)
        finally:
            if folder is not None:
                os.close(folder)

    def draft_path(self, path: str) -> str:
        """A name beside `path` that no file has, and that is never synced."""
        return path[: path.rfind("/") + 1] + next(self._draft_names)

    def refresh_module(self, path: str) -> None:
        """Python trusts bytecode whose source has the same size and second, so an edit must remove it."""
        if path.endswith(".py"):
            self._drop_bytecode(path)

    def _drop_bytecode(self, path: str) -> None:
        """Of one module, or with a trailing slash of a whole folder."""
        if not path.endswith((".py", "/")):
            return
        folder, module = posixpath.split(path)
        cache = posixpath.join(folder, "__pycache__")
        with contextlib.suppress(OSError):  # There is no bytecode, or the folder holds more than that.
            for name in os.listdir(os.path.join(self.root, cache)):
                if name.startswith(module[:-2]) and name.endswith(".pyc"):
                    name, descriptor = self.locate(f"{cache}/{name}")
                    os.unlink(name, dir_fd=descriptor)
            if not module:
                name, descriptor = self.locate(cache)
                os.rmdir(name, dir_fd=descriptor)

    def _enter(self, descriptor: int, folder: str, create: bool) -> int:
        for name in folder.split("/"):
            outer = descriptor
            try:
                if create:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=outer)
                descriptor = os.open(name, _FOLDER | NO_FOLLOW, dir_fd=outer)
            finally:
                os.close(outer)
        return descriptor

    def _leave(self) -> None:
        if self._open:
            os.close(self._open[1])
            self._open = None

    def _checked(self, path: str, create: bool) -> str:
        names = path.split("/")
        if os.name == "nt" and any(map(_NOT_ON_WINDOWS.search, names)):
            raise OSError(errno.EINVAL, "Windows does not allow that name")
        folder = self.root
        for name in names[:-1]:
            folder = os.path.join(folder, name)
            if create and not os.path.lexists(folder):
                os.mkdir(folder)
            if os.path.normcase(os.path.realpath(folder)) != os.path.normcase(folder):
                raise OSError(errno.ENOTDIR, "Not a directory")
        # Windows gives long names a second one, such as `FABRIC~1` for `.fabric`.
        if "~" in names[-1] and self.spellings.is_taken(path):
            raise OSError(errno.EEXIST, "Windows uses that name for another file")
        return os.path.join(folder, names[-1])


def set_mode(descriptor: int, mode: int) -> None:
    with contextlib.suppress(OSError, AttributeError):  # Some file systems have no modes.
        os.fchmod(descriptor, mode)
