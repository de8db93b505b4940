"""Fabric's log, in `FABRIC_HOME/logs`. It always gets unexpected exceptions, with their tracebacks.

With `FABRIC_LOG=debug` it gets states, requests and timings too. Never log a value or a secret.
"""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

from fabric_kernel.config.home import fabric_home, home_folder
from fabric_kernel.errors import FabricError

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


def explain(error: BaseException) -> FabricError:
    """`error` as one short message for the user. If it was not expected, its traceback is logged."""
    if isinstance(error, FabricError):
        return error
    log.error("Unexpected %s", type(error).__name__, exc_info=error)
    if isinstance(error, OSError) and error.errno:
        has_path = isinstance(error.filename, str | bytes | os.PathLike)
        where = f": {os.fsdecode(error.filename)}" if has_path else ""
        return FabricError(f"{error.strerror} on this computer{where}. Mend that, then try again.")
    path = fabric_home() / "logs" / "fabric.log"
    return FabricError(f"Fabric failed with {type(error).__name__}: {error}. Please report it with {path}.")


def log_loop_error(_loop: object, context: dict[str, Any]) -> None:
    """The exception handler of Fabric's own event loops, for callbacks that nobody awaits."""
    log.error("The event loop caught an error", exc_info=context.get("exception"))
