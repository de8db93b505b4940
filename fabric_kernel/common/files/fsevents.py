"""macOS's notices of changed files. They come late, so a reader writes a marker and waits to hear of that."""

from __future__ import annotations

import atexit
import ctypes
import os
import queue
import shutil
import tempfile
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_double, c_long, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

_LIBRARY = "/System/Library/Frameworks/CoreServices.framework/CoreServices"
_SINCE_NOW = 2**64 - 1
_NO_DEFER, _WATCH_ROOT, _FILE_EVENTS = 0x2, 0x4, 0x10
# Events were merged or dropped, the root moved, or a disk came or went.
_ANYTHING, _IS_FOLDER = 0x1 | 0x2 | 0x4 | 0x20 | 0x40 | 0x80, 0x20000
_MAX_UNREAD = 100_000
_MARKER_SECONDS = 0.5
_Callback = ctypes.CFUNCTYPE(
    None, c_void_p, c_void_p, c_size_t, POINTER(c_char_p), POINTER(c_uint32), c_void_p
)
# Each function's result, then its arguments.
_SIGNATURES: dict[str, list[Any]] = {
    "CFStringCreateWithFileSystemRepresentation": [c_void_p, c_void_p, c_char_p],
    "CFArrayCreate": [c_void_p, c_void_p, POINTER(c_void_p), c_long, c_void_p],
    "CFRelease": [None, c_void_p],
    "FSEventStreamCreate": [c_void_p, c_void_p, _Callback, c_void_p, c_void_p, c_uint64, c_double, c_uint32],
    "FSEventStreamSetDispatchQueue": [None, c_void_p, c_void_p],
    "FSEventStreamStart": [ctypes.c_ubyte, c_void_p],
    "FSEventStreamStop": [None, c_void_p],
    "FSEventStreamInvalidate": [None, c_void_p],
    "FSEventStreamRelease": [None, c_void_p],
    "dispatch_queue_create": [c_void_p, c_char_p, c_void_p],
    "dispatch_release": [None, c_void_p],
}
_listeners: dict[int, FSEvents] = {}


@_Callback
def _deliver(stream: int, _: int, count: int, paths: Any, flags: Any, ids: int) -> None:
    """One for all streams, since a late call must find it alive."""
    if listener := _listeners.get(stream):
        for index in range(count):
            listener.hear(os.fsdecode(paths[index]), flags[index])


class FSEvents:
    """As `Inotify`. A write to a file that stays open may be told only when that is closed."""

    descriptor = None

    def __init__(self, root: str) -> None:
        self._root = os.path.realpath(root)
        # Only one disk's events are in order. That also rules out network disks.
        if os.stat(self._root).st_dev != os.stat(tempfile.gettempdir()).st_dev:
            raise OSError("another disk")
        self._system = system = ctypes.CDLL(_LIBRARY)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(system, name)
            function.restype, function.argtypes = result, arguments
        self._markers = os.path.realpath(tempfile.mkdtemp(prefix="fabric-markers-"))
        self._folders: set[str] = set()
        self._heard: queue.SimpleQueue[tuple[str, int]] = queue.SimpleQueue()
        self._reads, self._is_silent = 0, False
        folders = map(os.fsencode, (self._root, self._markers))
        names = [system.CFStringCreateWithFileSystemRepresentation(None, each) for each in folders]
        array = system.CFArrayCreate(None, (c_void_p * 2)(*names), 2, None)
        self._held = [array, *names]
        how = _NO_DEFER | _WATCH_ROOT | _FILE_EVENTS
        self._queue = system.dispatch_queue_create(b"fabric", None)
        self._stream = system.FSEventStreamCreate(None, _deliver, None, array, _SINCE_NOW, 0.0, how)
        if self._stream:
            _listeners[self._stream] = self
            system.FSEventStreamSetDispatchQueue(self._stream, self._queue)
        self._started = self._stream and system.FSEventStreamStart(self._stream)
        atexit.register(self.close)  # A call into a Python that is ending would crash it.
        if not self._started:
            self.close()
            raise OSError("FSEvents did not start")

    def watch(self, folder: str) -> None:
        self._folders.add(folder)

    def hear(self, path: str, flags: int) -> None:
        """Runs on a thread of the system's."""
        unread = self._heard.qsize()
        if unread <= _MAX_UNREAD:
            self._heard.put((path, flags if unread < _MAX_UNREAD else _ANYTHING))

    def read(self) -> Iterator[tuple[str, bool]]:
        """As `Inotify.read`."""
        self._reads += 1
        patience, self._is_silent = 0 if self._is_silent and self._heard.empty() else _MARKER_SECONDS, False
        marker = os.path.join(self._markers, str(self._reads))
        try:
            os.makedirs(marker)  # The system clears old temporary folders.
            os.rmdir(marker)
            while (event := self._heard.get(timeout=patience))[0] != marker or event[1] & _ANYTHING:
                yield from self._meaning(*event)
                if event[1] & _ANYTHING and self._heard.empty():
                    return  # The marker may be among what was dropped.
        except (OSError, queue.Empty):
            self._is_silent = True
            yield "", True

    def close(self) -> None:
        if not self._held:
            return
        atexit.unregister(self.close)
        system, held, self._held = self._system, self._held, []
        if self._started:
            system.FSEventStreamStop(self._stream)
        if _listeners.pop(self._stream, None):
            system.FSEventStreamInvalidate(self._stream)
            system.FSEventStreamRelease(self._stream)
        system.dispatch_release(self._queue)
        for each in filter(None, held):
            system.CFRelease(each)
        shutil.rmtree(self._markers, ignore_errors=True)

    def _meaning(self, path: str, flags: int) -> Iterator[tuple[str, bool]]:
        if path.startswith(self._markers) and not flags & _ANYTHING:
            return
        if flags & _ANYTHING or not path.startswith(f"{self._root}/"):
            yield "", True
            return
        path, is_folder = path[len(self._root) + 1 :], bool(flags & _IS_FOLDER)
        while not path.isascii():  # The event may compose accents otherwise than the disk does.
            path, is_folder = path.rpartition("/")[0], True
        if path.rpartition("/")[0] in self._folders:
            yield path, is_folder
