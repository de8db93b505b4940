"""Of Windows's two event loops, one starts processes and the other watches ZeroMQ. The kernel needs both."""

from __future__ import annotations

import asyncio
import sys
from typing import Any

from tornado.platform.asyncio import SelectorThread

assert sys.platform == "win32"


class WindowsLoop(asyncio.ProactorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self._readers = SelectorThread(self)

    def add_reader(self, descriptor: Any, callback: Any, *arguments: Any) -> None:  # type: ignore[override]
        self._readers.add_reader(descriptor, callback, *arguments)

    def remove_reader(self, descriptor: Any) -> bool:
        return self._readers.remove_reader(descriptor)
