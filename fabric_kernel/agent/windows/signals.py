"""Windows has no signals between processes. The agent sends their numbers, and the kernel raises them."""

from __future__ import annotations

import _winapi
import contextlib
import os
import signal
import sys
import threading

assert sys.platform == "win32"


def obey_agent(pipe: int) -> None:
    """`pipe` is the handle that the kernel inherited."""

    def obey() -> None:
        with contextlib.suppress(OSError):
            while number := _winapi.ReadFile(pipe, 1)[0]:
                signal.raise_signal(number[0])  # Unlike `interrupt_main`, this also ends a `time.sleep`.

    os.set_handle_inheritable(pipe, False)
    threading.Thread(target=obey, name="fabric-signals", daemon=True).start()
