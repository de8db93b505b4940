"""How each path looked on both sides when they last agreed, for one project folder on one machine."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
from collections import deque
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.config.home import write_atomically
from fabric_kernel.config.log import log

_FORMAT = 1
_START_BYTES = 40
_LOCK_RETRY_SECONDS = 0.05


class Synced(NamedTuple):
    host: Stamp
    sandbox: Stamp
    is_output: bool = False
    """The user's code wrote this version. Any other may be a person's."""
    claims: int = 0
    """How many notebooks were running a cell when it was written."""
    is_dropped: bool = False
    """It was sent by an earlier sandbox, and has been ignored since."""


class Ledger:
    """A journal that every process which syncs the folder shares, and changes only within `locked`.

    A lost line does no harm: the path then looks changed on both sides, and its contents are compared.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.synced: dict[str, Synced] = {}
        self.facts: dict[str, Any] = {}
        """What tells the two folders from others at the same paths."""
        self.changed: deque[str] = deque()
        """The paths whose entries have changed, for the caller to take out."""
        self.replaced_by_others: dict[str, Stamp | None] = {}
        """For each output that another process brought home, the host's stamp before that."""
        self.contested: set[str] = set()
        """Outputs that several notebooks' cells may have written, for the caller to take out."""
        self._path = folder / f"files-{_FORMAT}.jsonl"
        self._start, self._offset = b"", 0
        self._records = 0
        self._has_read = False

    def host(self, path: str) -> Stamp | None:
        return last_synced.host if (last_synced := self.synced.get(path)) else None

    def sandbox(self, path: str) -> Stamp | None:
        return last_synced.sandbox if (last_synced := self.synced.get(path)) else None

    def is_output(self, path: str, host: Stamp | None) -> bool:
        """Whether the user's code wrote the version of `path` that has this stamp on the host."""
        return path in self.synced and self.synced[path].is_output and self.synced[path].host == host

    @contextlib.asynccontextmanager
    async def locked(self, on_wait: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
        """Wait until no other process syncs the folder, then read what they have added."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / "lock", timeout=0, thread_local=False)
        while True:
            try:
                lock.acquire()
                break
            except Timeout:
                on_wait()
                await asyncio.sleep(_LOCK_RETRY_SECONDS)
        try:
            await in_thread(self._refresh)
            yield
        finally:
            lock.release()

    def is_behind(self) -> bool:
        """Whether another process seems to have added something."""
        try:
            return self._path.stat().st_size != self._offset
        except FileNotFoundError:
            return False

    def update(self, synced: dict[str, Synced | None], **facts: Any) -> None:
        """None forgets a path."""
        self._write(synced, facts)
        self.changed += synced

    def note_sent(self, synced: dict[str, Synced | None], known: dict[str, Stamp]) -> None:
        """Like `update`, but a path that went as it is `known` on the host needs no second look."""
        self._write(synced, {})
        self.changed += [path for path in synced if known.get(path) != self.host(path)]

    def _write(self, synced: dict[str, Synced | None], facts: dict[str, Any]) -> None:
        if not (synced or facts):
            return
        self._apply(synced)
        self.facts |= facts
        try:
            if not self._start or self._records > 4 * len(self.synced) + 1000:
                content = _line(dict(self.synced), self.facts, edition=os.urandom(8).hex())
                write_atomically(self._path, content)
                self._start, self._offset = content[:_START_BYTES], len(content)
                self._records = len(self.synced)
                return
            with self._path.open("ab") as file:
                file.write(_line(synced, facts))
                self._offset = file.tell()
        except OSError as error:
            log.debug("The ledger %s was not written: %s", self._path, error.strerror)

    def _refresh(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            start, news = file.read(_START_BYTES), dict[str, Synced | None]()
            if start != self._start:  # It has been written anew, without the paths that were forgotten.
                self._start, self._offset, news = start, 0, dict.fromkeys(self.synced)
            file.seek(self._offset)
            for line in file:
                with contextlib.suppress(ValueError, TypeError, KeyError):  # Blank, or cut short by a crash.
                    entry = json.loads(line)
                    news |= {
                        p: v and Synced(Stamp(*v[0]), Stamp(*v[1]), *v[2:]) for p, v in entry["paths"].items()
                    }
                    self.facts |= entry.get("facts", {})
            self._offset = file.tell()
            news = {path: now for path, now in news.items() if now != self.synced.get(path)}
            if self._has_read:
                self.replaced_by_others |= {
                    p: self.host(p) for p, now in news.items() if now and now.is_output
                }
            self.contested.update(path for path, now in news.items() if now and now.claims > 1)
            self._apply(news)
            self.changed += news
        self._has_read = True

    def _apply(self, synced: dict[str, Synced | None]) -> None:
        self._records += len(synced)
        for path, last_synced in synced.items():
            if last_synced:
                self.synced[path] = last_synced
            else:
                self.synced.pop(path, None)


def _line(synced: dict[str, Synced | None], facts: dict[str, Any], **first: str) -> bytes:
    # The first line break closes a line that a crash cut short.
    return b"\n%s\n" % json.dumps({**first, "facts": facts, "paths": synced}, separators=(",", ":")).encode()
