"""The next version of a file, which nobody sees under its real name until it is whole."""

from __future__ import annotations

import contextlib
import os

from fabric_kernel.common.files.stamps import Stamp, stamp_of
from fabric_kernel.common.files.tree import NO_FOLLOW, Tree, set_mode

_NAMELESS = getattr(os, "O_TMPFILE", 0) if os.path.isdir("/proc/self/fd") else 0
_NO_WAIT = getattr(os, "O_NONBLOCK", 0)
_LARGE = 1 << 20
_KEPT_ATTRIBUTES = ("user.", "system.posix_acl_access")


class Draft:
    def __init__(self, tree: Tree, path: str, stamp: Stamp, target: str | None = None) -> None:
        """Begin the next version of `path`: a file with the mode and time of `stamp`, or a link."""
        self.path, self.stamp = tree.draft_path(path), stamp
        self._tree = tree
        self._descriptor: int | None = None
        self._named, self._is_link = True, target is not None
        self._partial: str | None = None
        name, folder = tree.locate(self.path, create=True)
        if target is not None:
            os.symlink(target, name, dir_fd=folder)
            return
        if _NAMELESS and stamp.size > _LARGE:
            # A process that is killed halfway then leaves nothing behind. Not every file system can do it.
            with contextlib.suppress(OSError):
                self._descriptor = os.open(".", _NAMELESS | os.O_WRONLY, 0o600, dir_fd=folder)
                self._named = False
        if self._descriptor is None:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | NO_FOLLOW
            self._descriptor = os.open(name, flags, 0o600, dir_fd=folder)

    def also_name(self, partial: str) -> None:
        """Give the unfinished file a second name, which `discard` can leave behind."""
        name, folder = self._tree.locate(self.path)
        with contextlib.suppress(OSError):  # That name is on another disk, or this one has no links.
            if self._named:
                os.link(name, partial, src_dir_fd=folder)
            else:
                os.link(f"/proc/self/fd/{self._descriptor}", partial, dst_dir_fd=folder, follow_symlinks=True)
            self._partial = partial

    def write(self, data: bytes | bytearray | memoryview) -> None:
        assert self._descriptor is not None
        _write_all(self._descriptor, data)

    def seal(self) -> None:
        """End the writing. The draft can now be read at `path`."""
        if self._descriptor is None:
            return
        self._set_details(self._descriptor)
        if not self._named:
            name, folder = self._tree.locate(self.path)
            os.link(f"/proc/self/fd/{self._descriptor}", name, dst_dir_fd=folder, follow_symlinks=True)
            self._named = True
        self._remove_partial()
        descriptor, self._descriptor = self._descriptor, None
        os.close(descriptor)
        if self.stamp.modified and os.utime not in os.supports_fd:
            with contextlib.suppress(OSError, OverflowError):
                os.utime(self._tree.locate(self.path)[0], ns=(self.stamp.modified, self.stamp.modified))

    def commit(self, path: str) -> Stamp | None:
        """Take the place of `path`, and return its new stamp."""
        self.seal()
        tree = self._tree
        if (present := tree.stamp(path)) and present.is_file:
            if not self._is_link:
                self._inherit(path)
            # SQLite would replay the old database's log into the new one.
            for suffix in tree.companions(path):
                tree.remove(path + suffix)
        tree.rename(self.path, path)
        self._named = False
        stamp = tree.stamp(path)
        tree.refresh_module(path)
        return stamp

    def append_to(self, path: str, present: Stamp, start: int) -> Stamp | None:
        """Add the draft's bytes from `start` on to the file at `path`, and return its new stamp.

        None means that it can't be written, or is no longer the version `present`.
        """
        tree = self._tree
        with tree.open(self.path, settle=False)[0] as source:
            name, folder = tree.locate(path)
            try:
                descriptor = os.open(name, os.O_WRONLY | os.O_APPEND | NO_FOLLOW | _NO_WAIT, dir_fd=folder)
            except OSError:
                return None
            try:
                if tree.stamp(path) != present or not stamp_of(os.fstat(descriptor)).is_file:
                    return None
                source.seek(start)
                try:
                    while data := source.read(_LARGE):
                        _write_all(descriptor, data)
                except OSError:
                    os.ftruncate(descriptor, present.size)
                    raise
                self._set_details(descriptor)
            finally:
                os.close(descriptor)
            size = present.size + source.tell() - start
        tree.refresh_module(path)
        stamp = tree.stamp(path)
        # If its writer has added something meanwhile, that must still look like a change.
        return stamp and (stamp if stamp.size == size else stamp._replace(size=size))

    def discard(self, *, keep_partial: bool = False) -> None:
        """Harmless after `commit`."""
        if not keep_partial:
            self._remove_partial()
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with contextlib.suppress(OSError):  # A network file system reports a full disk only now.
                os.close(descriptor)
        if self._named:
            self._named = False
            with contextlib.suppress(OSError):  # Its folder has gone, or has become read-only.
                self._tree.remove(self.path)

    def _remove_partial(self) -> None:
        if partial := self._partial:
            self._partial = None
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)

    def _set_details(self, descriptor: int) -> None:
        set_mode(descriptor, self.stamp.mode & 0o777 | 0o400)
        if self.stamp.modified and os.utime in os.supports_fd:
            with contextlib.suppress(OSError, OverflowError):  # It is another user's, or out of range.
                os.utime(descriptor, ns=(self.stamp.modified, self.stamp.modified))

    def _inherit(self, path: str) -> None:
        """Take on what writing into the old file would have kept: its owner, group, attributes and ACL."""
        tree = self._tree
        with (
            contextlib.suppress(PermissionError),  # The old file can't be read.
            tree.open(path, settle=False)[0] as old,
            tree.open(self.path, settle=False)[0] as new,
        ):
            theirs, ours = os.fstat(old.fileno()), os.fstat(new.fileno())
            if theirs.st_nlink > 1:
                tree.parted_links.append(path)
            if hasattr(os, "listxattr"):
                with contextlib.suppress(OSError):  # The file system has none.
                    for name in os.listxattr(old.fileno()):
                        if name.startswith(_KEPT_ATTRIBUTES):
                            os.setxattr(new.fileno(), name, os.getxattr(old.fileno(), name))
                            set_mode(new.fileno(), ours.st_mode & 0o777)
            if (theirs.st_uid, theirs.st_gid) != (ours.st_uid, ours.st_gid):
                with contextlib.suppress(OSError):  # Only a member may give the group, and root the owner.
                    os.fchown(new.fileno(), -1, theirs.st_gid)
                    os.fchown(new.fileno(), theirs.st_uid, -1)


def _write_all(descriptor: int, data: bytes | bytearray | memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
