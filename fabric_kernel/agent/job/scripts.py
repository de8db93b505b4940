"""Runs a job that is not Python, from within the job's kernel."""

from __future__ import annotations

import codecs
import io
import subprocess
import sys
import threading
from typing import TextIO

_LAST_OUTPUT_SECONDS = 5.0
"""What the program left in the background may hold its pipes open."""


class ExitCodeError(Exception):
    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def run(argv: list[str], language: str) -> None:
    child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    pipes = ((child.stdout, sys.stdout), (child.stderr, sys.stderr))
    copiers = [threading.Thread(target=_copy, args=pair, daemon=True) for pair in pipes]
    for copier in copiers:
        copier.start()
    try:
        code = child.wait()
    except KeyboardInterrupt:
        code = child.wait()  # It has had the interrupt too, and may be writing a checkpoint.
    for copier in copiers:
        copier.join(_LAST_OUTPUT_SECONDS)
    if code:
        raise ExitCodeError(f"The {language} cell exited with code {code}.")


def _copy(pipe: io.BufferedReader, stream: TextIO) -> None:
    for text in codecs.iterdecode(iter(pipe.read1, b""), "utf-8", "replace"):
        stream.write(text)
        stream.flush()
