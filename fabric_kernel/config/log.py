"""Fabric's log, in `FABRIC_HOME/logs`. It always gets unexpected exceptions, with their tracebacks.

With `FABRIC_LOG=debug` it gets states, requests and timings too. Never log a value or a secret.
"""

from __future__ import annotations

import logging
import os
from pathlib import Path

from fabric_kernel.config.home import home_folder

MAX_BYTES = 5 << 20
"""A log of this size replaces the one older log that is kept."""


def log_path() -> Path:
    return home_folder("logs") / "fabric.log"


class _SharedFile(logging.Handler):
    """Opens the file for each record, because kernels, watchdogs and commands all append to it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            path = log_path()
            with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                print(self.format(record), file=file)
                is_full = file.tell() > MAX_BYTES
            if is_full:
                path.replace(path.with_suffix(".old.log"))
        except OSError:
            return  # A full disk must not also fail the work that is being logged.


# Not from `getLogger`: the extension and the API run in the user's process, whose logging is their own.
log = logging.Logger("fabric", logging.DEBUG if os.environ.get("FABRIC_LOG") == "debug" else logging.WARNING)
_handler = _SharedFile()
_handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(levelname)s %(module)s: %(message)s"))
log.addHandler(_handler)
