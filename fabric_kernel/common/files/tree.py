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
from fabric_kernel.common.files.rules import DRAFT_PREFIX
from fabric_kernel.common.files.stamps import Stamp, malformed, stamp_of

# With descriptors, a sandbox that shares the folder can't swap in a link between a check and its use.
_BY_DESCRIPTOR = os.open in os.supports_dir_fd
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
_FOLDER = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0)
_NAMELESS = getattr(os, "O_TMPFILE", 0) if os.path.isdir("/proc/self/fd") else 0
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_NOT_ON_WINDOWS = re.compile(r"[\\:]|[. ]$|~\d|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_BAD_PATH = re.compile(r"\0|(?:^|/)\.{0,2}(?:/|\Z)|[\ud800-\udc7f\udd00-\udfff]")
_MAX_DEPTH = 200
_LARGE = 1 << 20


def check_path(path: Any) -> str:
    """`path` if it is a plain relative path, which can't lead up or out."""
    if type(path) is not str or len(path) > 4096 or path.count("/") > _MAX_DEPTH or _BAD_PATH.search(path):
        raise malformed("a path")
    return path


class Tree:
    """For one thread at a time. Use it in a `with` block."""

    def __init__(self, root: str) -> None:
        self.root = os.path.realpath(root)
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
            return stamp_of(os.lstat(name, dir_fd=folder))
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise

    def open(self, path: str, settle: bool = True) -> tuple[BinaryIO, Stamp]:
        """A regular file and its stamp. With `settle`, any later write will change the stamp."""
        name, folder = self.locate(path)
        descriptor = os.open(name, os.O_RDONLY | _NO_FOLLOW | getattr(os, "O_NONBLOCK", 0), dir_fd=folder)
        stamp = stamp_of(os.fstat(descriptor))
        if not stamp.is_file:
            os.close(descriptor)
            raise OSError(errno.EINVAL, "Not a regular file")
        if settle:
            stamp.settle()
        return open(descriptor, "rb", buffering=0), stamp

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
            descriptor = os.open(name, _FOLDER | _NO_FOLLOW, dir_fd=folder)
            try:
                # A shared folder's set-group-id bit is the user's, and stays.
                _set_mode(descriptor, mode & 0o777 | 0o700 | os.fstat(descriptor).st_mode & stat.S_ISGID)
            finally:
                os.close(descriptor)

    def remove(self, path: str) -> bool:
        """Remove a file, a link or an empty folder. False for a folder that still holds something."""
        stamp = self.stamp(path)
        if stamp is None:
            return True
        self._drop_bytecode(path + "/" if stamp.is_folder else path)
        name, folder = self.locate(path)
        try:
            (os.rmdir if stamp.is_folder else os.unlink)(name, dir_fd=folder)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        return True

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

    def draft(self, path: str, stamp: Stamp, target: str | None = None) -> Draft:
        """Begin the next version of `path`: a file, or a link to `target`."""
        return Draft(self, path[: path.rfind("/") + 1] + next(self._draft_names), stamp, target)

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
        with contextlib.suppress(OSError):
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
                descriptor = os.open(name, _FOLDER | _NO_FOLLOW, dir_fd=outer)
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
        return os.path.join(folder, names[-1])


def _set_mode(descriptor: int, mode: int) -> None:
    with contextlib.suppress(OSError, AttributeError):  # Some file systems have no modes.
        os.fchmod(descriptor, mode)


class Draft:
    """A file or link that nobody sees under its real name until it is whole."""

    def __init__(self, tree: Tree, path: str, stamp: Stamp, target: str | None) -> None:
        self.path, self.stamp = path, stamp
        self._tree = tree
        self._descriptor: int | None = None
        self._named = True
        name, folder = tree.locate(path, create=True)
        if target is not None:
            os.symlink(target, name, dir_fd=folder)
            return
        if _NAMELESS and stamp.size > _LARGE:
            # A process that is killed halfway through then leaves nothing behind.
            with contextlib.suppress(OSError):
                self._descriptor = os.open(".", _NAMELESS | os.O_WRONLY, 0o600, dir_fd=folder)
                self._named = False
        if self._descriptor is None:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _NO_FOLLOW
            self._descriptor = os.open(name, flags, 0o600, dir_fd=folder)

    def write(self, data: bytes | memoryview) -> None:
        assert self._descriptor is not None
        while data:
            data = data[os.write(self._descriptor, data) :]

    def seal(self) -> None:
        """End the writing. The draft can now be read at `path`."""
        if self._descriptor is None:
            return
        _set_mode(self._descriptor, self.stamp.mode & 0o777 | 0o400)
        if self.stamp.modified and os.utime in os.supports_fd:
            with contextlib.suppress(OSError):
                os.utime(self._descriptor, ns=(self.stamp.modified, self.stamp.modified))
        if not self._named:
            name, folder = self._tree.locate(self.path)
            os.link(f"/proc/self/fd/{self._descriptor}", name, dst_dir_fd=folder, follow_symlinks=True)
            self._named = True
        descriptor, self._descriptor = self._descriptor, None
        os.close(descriptor)

    def commit(self, path: str) -> Stamp | None:
        """Take the place of `path`, and return its new stamp."""
        self.seal()
        self._tree.rename(self.path, path)
        self._named = False
        stamp = self._tree.stamp(path)
        self._tree.refresh_module(path)
        return stamp

    def discard(self) -> None:
        """Harmless after `commit`."""
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with contextlib.suppress(OSError):
                os.close(descriptor)
        if self._named:
            self._named = False
            with contextlib.suppress(OSError):
                self._tree.remove(self.path)
