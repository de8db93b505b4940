"""This process's stdin, stdout and stderr. No wait on one of them blocks the loop or an exit."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import functools
import getpass
import os
import select
import shutil
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

from fabric_kernel.errors import UsageError
from fabric_kernel.gauges import Gauges
from fabric_kernel.reporter import printable
from fabric_kernel.sandbox.daemons import DaemonThreads
from fabric_kernel.supervisor.frontend import Frontend

T = TypeVar("T")
_THREADS = DaemonThreads()
_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_PROGRESS_AFTER = 0.7
_PROGRESS_EVERY = 0.1


class Console(Frontend):
    def __init__(self, reword: Callable[[str], str]) -> None:
        self._reword = reword
        self._draws = os.isatty(2) and os.environ.get("TERM") != "dumb"
        self._gauges, self._drawn_at = Gauges(), 0.0
        self._timer: asyncio.TimerHandle | None = None

    def write(self, stream: str, text: str) -> None:
        self.end_progress()
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        write_all(stream, text.encode(encoding, errors="replace"))

    def notice(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self.write("stderr", printable(self._reword(text)) + "\n")

    def progress(self, text: str, done: float | None = None, total: float | None = None) -> None:
        if self._draws and not self.is_quiet:
            self._gauges.update(text, done, total)
            if self._timer is None:
                delay = _PROGRESS_EVERY if self._drawn_at else _PROGRESS_AFTER
                self._timer = asyncio.get_running_loop().call_later(delay, self._draw)

    def end_progress(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._drawn_at:
            _redraw("")
        self._timer, self._drawn_at, self._gauges = None, 0.0, Gauges()

    def give_up_screen(self) -> None:
        """A command's own output comes now, which a progress line would overwrite."""
        self.end_progress()
        self._draws = False

    @property
    def can_ask(self) -> bool:
        return os.isatty(0) and os.isatty(2)

    async def ask(self, prompt: str, *, secret: bool = False) -> str:
        if not self.can_ask:
            return await super().ask(prompt, secret=secret)
        self.end_progress()
        if secret:
            with keeping_terminal_modes():
                return await in_daemon_thread(functools.partial(getpass.getpass, printable(prompt)))
        self.write("stderr", printable(prompt))
        return (await in_daemon_thread(_read)).decode(errors="replace").strip()

    def _draw(self) -> None:
        self._timer, self._drawn_at = None, time.monotonic()
        line = "; ".join(reading.text for reading in self._gauges.read())
        _redraw(" ".join(printable(line).split())[: shutil.get_terminal_size().columns - 1])


def _redraw(line: str) -> None:
    with contextlib.suppress(OSError):
        write_all("stderr", f"\r\x1b[K{line}".encode())


@contextlib.contextmanager
def keeping_terminal_modes() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import termios

    modes = termios.tcgetattr(0)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # The terminal has hung up.
            termios.tcsetattr(0, termios.TCSADRAIN, modes)


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, it lets the process end while `work` still waits."""
    return await asyncio.wrap_future(_THREADS.submit(work))


def write_all(stream: str, data: bytes) -> None:
    descriptor, rest = _DESCRIPTORS[stream], memoryview(data)
    while rest and getattr(sys, stream):  # If it was closed at the start, its number is another file's.
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


async def pass_on(stream: str, data: bytes) -> None:
    """A slow reader slows the command down."""
    await in_daemon_thread(functools.partial(write_all, stream, data))


def _read() -> bytes:
    while True:
        try:
            return os.read(0, 1 << 18)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError:
            return b""  # Closed, or a terminal that has hung up.


async def read_stdin() -> AsyncIterator[bytes]:
    with contextlib.suppress(OSError, AttributeError):
        if os.tcgetpgrp(0) != os.getpgrp():
            return  # A job in the background would be stopped for reading.
    while sys.stdin and (data := await in_daemon_thread(_read)):
        yield data


async def read_text(limit: int) -> str:
    content = b""
    async for data in read_stdin():
        if len(content := content + data) > limit:
            raise UsageError(f"Code may have {limit:,} bytes at most. Put it in a file and run that.")
    return os.fsdecode(content.removeprefix(codecs.BOM_UTF8))
