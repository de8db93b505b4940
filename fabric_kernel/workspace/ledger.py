"""How each path looked on both sides when it was last level, in a journal that outlives a killed host."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.config.home import write_atomically

_FORMAT = 1


class Synced(NamedTuple):
    host: Stamp
    sandbox: Stamp


class Ledger:
    """A lost line does no harm: the path then looks changed on both sides, and its contents are compared."""

    def __init__(self, folder: Path) -> None:
        self.synced: dict[str, Synced] = {}
        self.began = time.time_ns()
        """When the copy was first made."""
        self._path = folder / f"files-{_FORMAT}.jsonl"
        self._position = 0, 0
        self._records = 0

    def host(self, path: str) -> Stamp | None:
        return last_synced.host if (last_synced := self.synced.get(path)) else None

    def sandbox(self, path: str) -> Stamp | None:
        return last_synced.sandbox if (last_synced := self.synced.get(path)) else None

    def refresh(self) -> None:
        """Read what other processes have added."""
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            identity, offset = self._position
            if identity != (found := os.fstat(file.fileno()).st_ino):
                offset = 0
            file.seek(offset)
            for line in file:
                with contextlib.suppress(ValueError, TypeError, KeyError):
                    entry = json.loads(line)
                    self.began = min(self.began, entry["began"])
                    self._apply(
                        {p: v and Synced(Stamp(*v[0]), Stamp(*v[1])) for p, v in entry["paths"].items()}
                    )
            self._position = found, file.tell()

    def update(self, synced: dict[str, Synced | None]) -> None:
        """None forgets a path."""
        if not synced:
            return
        self._apply(synced)
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            if self._records > 4 * len(self.synced) + 1000:
                write_atomically(self._path, self._line(dict(self.synced)))
                self._records = len(self.synced)
                return
            with self._path.open("ab", buffering=0) as file:
                written = file.write(self._line(synced))
                identity = os.fstat(file.fileno()).st_ino
                if self._position in ((identity, file.tell() - written), (0, file.tell() - written)):
                    self._position = identity, file.tell()

    def _line(self, synced: dict[str, Synced | None]) -> bytes:
        # The first line break closes a line that a crash cut short.
        return b"\n%s\n" % json.dumps({"began": self.began, "paths": synced}, separators=(",", ":")).encode()

    def _apply(self, synced: dict[str, Synced | None]) -> None:
        self._records += len(synced)
        for path, last_synced in synced.items():
            if last_synced:
                self.synced[path] = last_synced
            else:
                self.synced.pop(path, None)
