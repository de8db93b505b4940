"""How each path looked on both sides when it was last level, in a journal that outlives a killed host."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from fabric_kernel.agent.files.stamps import Stamp
from fabric_kernel.config.home import write_atomically

_FORMAT = 1


class Level(NamedTuple):
    host: Stamp
    sandbox: Stamp


class Ledger:
    """A lost line does no harm: the path then looks changed on both sides, and its contents are compared."""

    def __init__(self, folder: Path) -> None:
        self.levels: dict[str, Level] = {}
        self.began = time.time_ns()
        """When the copy was first made."""
        self._path = folder / f"files-{_FORMAT}.jsonl"
        self._position = 0, 0
        self._records = 0

    def host(self, path: str) -> Stamp | None:
        return level.host if (level := self.levels.get(path)) else None

    def sandbox(self, path: str) -> Stamp | None:
        return level.sandbox if (level := self.levels.get(path)) else None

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
                        {p: v and Level(Stamp(*v[0]), Stamp(*v[1])) for p, v in entry["paths"].items()}
                    )
            self._position = found, file.tell()

    def update(self, levels: dict[str, Level | None]) -> None:
        """None forgets a path."""
        if not levels:
            return
        self._apply(levels)
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            if self._records > 4 * len(self.levels) + 1000:
                write_atomically(self._path, self._line(dict(self.levels)))
                self._records = len(self.levels)
                return
            with self._path.open("ab", buffering=0) as file:
                written = file.write(self._line(levels))
                identity = os.fstat(file.fileno()).st_ino
                if self._position in ((identity, file.tell() - written), (0, file.tell() - written)):
                    self._position = identity, file.tell()

    def _line(self, levels: dict[str, Level | None]) -> bytes:
        # The first line break closes a line that a crash cut short.
        return b"\n%s\n" % json.dumps({"began": self.began, "paths": levels}, separators=(",", ":")).encode()

    def _apply(self, levels: dict[str, Level | None]) -> None:
        self._records += len(levels)
        for path, level in levels.items():
            if level:
                self.levels[path] = level
            else:
                self.levels.pop(path, None)
