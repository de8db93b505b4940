"""Linux's notices of changed files that also say, without any privilege, whether this process made them."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fabric_kernel.common.files.events import CHANGES, IS_FOLDER, MODIFY, NAMING, OVERFLOW, UNREADABLE, queued

_CLOSE_ON_EXEC, _NO_WAITING, _REPORT_FOLDER_AND_NAME = 1, 2, 0xC00
_ADD, _NO_FOLLOW, _ONLY_FOLDERS = 1, 4, 8
_OF_CHILDREN = 0x8000000
_EVENTS = CHANGES | _OF_CHILDREN | IS_FOLDER
_CURRENT_FOLDER, _ONLY_TO_IDENTIFY, _MAX_HANDLE = -100, 0x200, 128
# An event's length, mask and process, and the size of the folder's handle, whose type and bytes follow.
_EVENT = struct.Struct("=I4xQ4xi12xI")
_BARE_EVENT = struct.Struct("=I4xQ")


class Notice(NamedTuple):
    path: str
    is_ours: bool
    is_folder: bool
    rewrites: bool
    """It changed the content, or what the name stands for."""


class Fanotify:
    """Raises `OSError` wherever it can't promise to notice every change: before Linux 5.13, in containers."""

    def __init__(self, root: str) -> None:
        if sys.platform != "linux":
            raise OSError("fanotify needs Linux")
        self._root, self._libc = root, ctypes.CDLL(None, use_errno=True)
        self._descriptor: int = self._libc.fanotify_init(
            _CLOSE_ON_EXEC | _NO_WAITING | _REPORT_FOLDER_AND_NAME, os.O_RDONLY
        )
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "no fanotify")
        self._prefixes: dict[bytes, list[str]] = {}

    def watch(self, folders: Iterable[str]) -> None:
        """Report on what stands directly in these folders, and no others."""
        prefixes: dict[bytes, list[str]] = {}
        for folder in folders:
            path = os.fsencode(os.path.join(self._root, folder or "."))
            flags, events = _ADD | _NO_FOLLOW | _ONLY_FOLDERS, ctypes.c_uint64(_EVENTS)
            if self._libc.fanotify_mark(self._descriptor, flags, events, _CURRENT_FOLDER, path) == 0:
                # Mounts can give one folder several paths.
                prefixes.setdefault(self._handle(path), []).append(folder and folder + "/")
            elif not isinstance(error := _failure(), UNREADABLE):
                raise error
        self._prefixes = prefixes

    def read(self) -> Iterator[Notice | None]:
        """None means that some were lost."""
        process = os.getpid()
        for data in queued(self._descriptor):
            if data is None:
                yield None
                return
            at = 0
            while at < len(data):
                length, mask = _BARE_EVENT.unpack_from(data, at)
                if mask & OVERFLOW:
                    yield None
                elif mask & NAMING or not mask & IS_FOLDER:
                    yield from self._notices(data[at : at + length], process)
                at += length

    def close(self) -> None:
        os.close(self._descriptor)

    def _notices(self, event: bytes, process: int) -> Iterator[Notice]:
        _, mask, author, size = _EVENT.unpack_from(event)
        name_at = _EVENT.size + 4 + size
        name = os.fsdecode(event[name_at:].partition(b"\0")[0])
        for prefix in self._prefixes.get(event[_EVENT.size : name_at], ()):
            yield Notice(
                prefix + name, author == process, bool(mask & IS_FOLDER), bool(mask & (MODIFY | NAMING))
            )

    def _handle(self, path: bytes) -> bytes:
        """The type and the bytes by which events name this folder."""
        for flags in (_ONLY_TO_IDENTIFY, 0):  # Linux before 6.5 lacks the first.
            handle = ctypes.create_string_buffer(struct.pack("I", _MAX_HANDLE), 8 + _MAX_HANDLE)
            mount = ctypes.byref(ctypes.c_int())
            if self._libc.name_to_handle_at(_CURRENT_FOLDER, path, handle, mount, flags) == 0:
                return handle.raw[4 : 8 + struct.unpack_from("I", handle)[0]]
        raise _failure()


def _failure() -> OSError:
    return OSError(ctypes.get_errno(), "can't watch")
