"""Starting processes on Windows, which has neither `fork` nor sessions."""

from __future__ import annotations

import sys
from collections.abc import Sequence

_NEW_PROCESS_GROUP, _NO_WINDOW, _LEAVE_JOB = 0x200, 0x8000000, 0x1000000
OWN_CONSOLE = _NEW_PROCESS_GROUP | _NO_WINDOW if sys.platform == "win32" else 0
"""The `creationflags` that do what `start_new_session` does elsewhere, and open no window."""

# A terminal or an SSH server may end its whole job at once, and not every job lets a process leave.
_START_AND_EXIT = f"""
import subprocess, sys
def start(flags): subprocess.Popen(sys.argv[1:], stdin=0, stdout=1, stderr=2, creationflags=flags)
try: start({OWN_CONSOLE | _LEAVE_JOB})
except PermissionError: start({OWN_CONSOLE})
"""


def as_orphan(command: Sequence[str]) -> list[str]:
    """Starts `command` with its own three streams and exits, since VS Code kills a kernel's descendants."""
    return [sys.executable, "-I", "-S", "-c", _START_AND_EXIT, *command]
