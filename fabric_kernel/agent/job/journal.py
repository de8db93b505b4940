"""What a job leaves on its machine's disk: its output, and its end."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
from typing import IO

from fabric_kernel.agent.atomic import replace_text
from fabric_kernel.common.requests.job import MAX_OUTPUT, End

_FORMAT = 1
_PIECE = 1 << 20
_ROOM_FOR_ERRORS = 16 << 20
_LEFT_OUT = "\nFabric: Output was left out here, because the job's log had no room for it.\n"


class Journal:
    def __init__(self, private: str) -> None:
        self.grown = asyncio.Event()
        self._output_path = os.path.join(private, "job-output")
        self._end_path = os.path.join(private, "job-end.json")
        self._output: IO[bytes] | None = None
        self._size = 0
        self._dropping = False

    def begin(self) -> None:
        self._output = open(self._output_path, "wb", buffering=0)  # noqa: SIM115

    def add(self, kind: str, content: bytes) -> None:
        line = b'["%s",%s]\n' % (kind.encode(), bytes(content).replace(b"\n", b" "))
        limit = MAX_OUTPUT if kind == "error" else MAX_OUTPUT - _ROOM_FOR_ERRORS
        kept = self._size + len(line) <= limit and self._write(line)
        if not (kept or self._dropping):
            self._write(json.dumps(["stream", {"name": "stderr", "text": _LEFT_OUT}]).encode() + b"\n")
        self._dropping = not kept

    def read(self, offset: int) -> bytes:
        try:
            with open(self._output_path, "rb") as file:
                file.seek(offset)
                return file.read(_PIECE)
        except FileNotFoundError:
            return b""

    def write_end(self, end: End) -> None:
        replace_text(self._end_path, json.dumps({"format": _FORMAT, "end": end}), durable=True)

    def read_end(self) -> End | None:
        with contextlib.suppress(FileNotFoundError), open(self._end_path) as file:
            return json.load(file)["end"]
        return None

    def _write(self, line: bytes) -> bool:
        """Wholly or not at all, even on a full disk."""
        assert self._output
        with contextlib.suppress(OSError):
            self._output.seek(self._size)
            if self._output.write(line) == len(line):
                self._size += len(line)
                self.grown.set()
                return True
            self._output.truncate(self._size)
        return False
