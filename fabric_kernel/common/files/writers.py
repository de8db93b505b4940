"""Which files a process holds open for writing, or has mapped for it. Only Linux can tell."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time

_FRESH_NANOSECONDS = 10**9


class Writers:
    def __init__(self) -> None:
        self._inodes: set[tuple[int, int]] = set()
        self._listed_at = 0

    def hold(self, descriptor: int) -> bool:
        """Whether any process is writing the file that `descriptor` reads."""
        if sys.platform != "linux" or _can_lease(descriptor):
            return False
        # A lease is also refused to one who does not own the file, and on network file systems.
        status, now = os.fstat(descriptor), time.time_ns()
        if now - self._listed_at > _FRESH_NANOSECONDS or self._listed_at < status.st_ctime_ns < now:
            self._listed_at, self._inodes = now, _written_inodes()
        return (status.st_dev, status.st_ino) in self._inodes


def _can_lease(descriptor: int) -> bool:
    """Linux grants a read lease only on a file that nobody has open for writing."""
    import fcntl

    try:
        # A writer who arrives meanwhile causes a signal. The usual one would end this process.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return False
    return True


def _written_inodes() -> set[tuple[int, int]]:
    paths: list[str] = []
    for process in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            paths += _written_by(process)
    inodes = set()
    for path in paths:
        with contextlib.suppress(OSError):  # It has been closed.
            status = os.stat(path)
            inodes.add((status.st_dev, status.st_ino))
    return inodes


def _written_by(process: str) -> list[str]:
    paths = []
    with os.scandir(f"/proc/{process}/fd") as links:
        for link in links:
            with contextlib.suppress(FileNotFoundError):
                if link.stat(follow_symlinks=False).st_mode & 0o200 and os.readlink(link).startswith("/"):
                    paths.append(link.path)
    with open(f"/proc/{process}/maps", "rb") as maps:
        mapped = [line.rstrip(b"\n").split(None, 5)[-1] for line in maps if b" rw-s " in line]
    return paths + [f"/proc/{process}/root{os.fsdecode(path)}" for path in mapped]
