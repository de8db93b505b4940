"""Linux's notices of changed files, read on demand so that none is ever still on its way."""

from __future__ import annotations

import os
import struct
import sys
import threading
from collections.abc import Iterator

from fabric_kernel.common.files.events import CHANGES, IS_FOLDER, OVERFLOW, UNREADABLE, queued

_REMOVED = 0x8000
_ONLY_REAL_FOLDERS, _NOT_UNLINKED = 0x3000000, 0x4000000
_HEADER = struct.Struct("iIII")
# NFS, SMB (three kinds), 9p, FUSE, Lustre, GPFS, Ceph, AFS and VirtualBox: others write there unnoticed.
_SHARED_FILE_SYSTEMS = (
    *(0x6969, 0x517B, 0xFF534D42, 0xFE534D42, 0x01021997, 0x65735546),
    *(0x0BD00BD0, 0x47504653, 0x00C36400, 0x5346414F, 0x786F4256),
)


class Inotify:
    """Raises `OSError` wherever it can't promise to notice every change."""

    def __init__(self, root: str, other_machines: bool) -> None:
        """With `other_machines`, what they write to a network file system counts too."""
        if sys.platform != "linux":
            raise OSError("inotify needs Linux")
        try:
            import ctypes
        except ImportError as error:
            raise OSError("this Python has no ctypes") from error

        self._libc, self._errno = ctypes.CDLL(None, use_errno=True), ctypes.get_errno
        details = ctypes.create_string_buffer(256)
        self._libc.statfs(os.fsencode(root), details)
        if other_machines and struct.unpack_from("I", details)[0] in _SHARED_FILE_SYSTEMS:
            raise OSError("a network file system")
        self.descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self.descriptor < 0:
            raise OSError("too many inotify instances")
        self._root = root
        self._prefixes: dict[int, str] = {}

    def watch(self, folder: str) -> None:
        path = os.fsencode(os.path.join(self._root, folder) if folder else self._root + "/.")
        number = self._libc.inotify_add_watch(
            self.descriptor, path, CHANGES | _ONLY_REAL_FOLDERS | _NOT_UNLINKED
        )
        if number >= 0:
            self._prefixes[number] = folder + "/" if folder else ""
        elif not isinstance(error := OSError(self._errno(), "can't watch"), UNREADABLE):
            raise error

    def read(self) -> Iterator[tuple[str, bool]]:
        """Changed paths, each with whether it is a folder. The root, "", means that anything may have."""
        for data in queued(self.descriptor):
            if data is None:
                yield "", True
                return
            at = 0
            while at < len(data):
                number, mask, _, length = _HEADER.unpack_from(data, at)
                at += _HEADER.size + length
                if mask & OVERFLOW:
                    yield "", True
                elif mask & _REMOVED:
                    if self._prefixes.pop(number, None) == "":
                        yield "", True
                elif length and number in self._prefixes:
                    name = os.fsdecode(data[at - length : at].rstrip(b"\0"))
                    yield self._prefixes[number] + name, bool(mask & IS_FOLDER)

    def close(self) -> None:
        # The kernel takes some 10 ms to tear the watches down.
        threading.Thread(target=os.close, args=(self.descriptor,), daemon=True).start()
