"""Fabric's own work inside the kernel, such as saving variables: on the main thread, between cells."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import Any

from fabric_kernel.common.errors import describe_failure
from fabric_kernel.common.layout import Layout
from fabric_kernel.common.requests.declarations import find_handler
from fabric_kernel.common.shell.context import Context

REQUEST = "fabric_request"
if sys.platform == "win32":
    CANCEL_SIGNAL = signal.SIGBREAK
else:
    # Ignored by default and hardly used, so a late one harms nothing and cells keep the rest.
    CANCEL_SIGNAL = signal.SIGURG


class Cancelled(KeyboardInterrupt):
    """Raised in an operation that the host no longer wants."""


def cancel_path(layout: Layout, number: int) -> str:
    """A file that cancels an operation even before it begins, when a signal would be missed."""
    return os.path.join(layout.sockets, f"cancel-{number}")


def interrupted_path(layout: Layout) -> str:
    """Lists the cells that were interrupted, for those that had not begun and so missed the signal."""
    return os.path.join(layout.sockets, "interrupted")


class Operations:
    def __init__(self, shell: Any, layout: Layout, progress: int, signals: int = -1) -> None:
        self._shell, self._layout = shell, layout
        self._running: int | None = None
        signal.signal(CANCEL_SIGNAL, lambda *_: self._stop_if_cancelled())
        if sys.platform == "win32":
            import msvcrt

            from fabric_kernel.agent.windows.signals import obey_agent

            obey_agent(signals)
            progress = msvcrt.open_osfhandle(progress, os.O_WRONLY)
        else:
            signal.siginterrupt(CANCEL_SIGNAL, False)
        os.set_inheritable(progress, False)
        self._progress = progress

    def run(self, number: int, function: str, params: dict[str, Any]) -> dict[str, Any]:
        def progress(text: str) -> None:
            os.write(
                self._progress, f"{number} {' '.join(text[:500].splitlines())}\n".encode(errors="replace")
            )

        try:
            # Imported first: a cancel in the middle of an import would leave half a package behind.
            operation = find_handler(function)
            try:
                self._running = number
                self._stop_if_cancelled()
                return {"value": operation(Context(self._shell, self._layout, progress), **params)}
            finally:
                self._running = None
        except KeyboardInterrupt:
            return {"error": "The work was interrupted."}
        except (Exception, SystemExit) as error:
            return describe_failure(error)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(cancel_path(self._layout, number))

    def was_interrupted(self, cell: str) -> bool:
        try:
            with open(interrupted_path(self._layout)) as file:
                return cell in file.read().splitlines()
        except OSError:
            return False

    def _stop_if_cancelled(self) -> None:
        if self._running is not None and os.path.exists(cancel_path(self._layout, self._running)):
            self._running = None
            raise Cancelled
