"""Writes small buffers' chunks in a thread, while a save goes on to the next object."""

from __future__ import annotations

import collections
import contextlib
import threading

from fabric_kernel.common.chunks.packs import PackWriter

_WORTH_A_THREAD = 4
_LONGEST = 32


class Backlog:
    """A thread ends when it has caught up, so an interrupt at any point leaves none waiting."""

    def __init__(self, packs: PackWriter) -> None:
        self._packs, self._writing = packs, threading.Lock()
        self._waiting: collections.deque[tuple[str, bytes, bytes]] = collections.deque()
        self._failure: Exception | None = None

    def add(self, chunk: str, fingerprint: bytes, data: bytes) -> None:
        self._waiting.append((chunk, fingerprint, data))
        if len(self._waiting) >= _LONGEST:
            self.finish()
        elif len(self._waiting) >= _WORTH_A_THREAD and not self._writing.locked():
            with contextlib.suppress(RuntimeError):  # The sandbox's limit on processes is reached.
                threading.Thread(target=self._write, name="fabric-chunks", daemon=True).start()

    def finish(self) -> None:
        self._write()
        if self._failure:
            raise self._failure

    def drop(self) -> None:
        """Nothing is written after this."""
        self._waiting.clear()
        with self._writing:
            pass

    def _write(self) -> None:
        with self._writing, contextlib.suppress(IndexError):  # `drop` may empty it at any time.
            while not self._failure:
                waiting = self._waiting.popleft()
                try:
                    self._packs.add(*waiting)
                except Exception as error:
                    self._failure = error
