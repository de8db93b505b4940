"""Kills a sandbox's largest process just below the memory limit, where Linux would kill them all at it.

Kubernetes asks for that on cgroup v2 (`memory.oom.group`). The agent, its autosaves and the pod's files
would then die with the cell that used too much.
"""

from __future__ import annotations

import os
import signal
import threading
import time
from pathlib import Path

from fabric_kernel.common.processes import descendants, send_signal

_MARGIN_SHARE = 0.05
_LARGEST_MARGIN = 256 << 20
_BYTES_PER_SECOND = 4 << 30
"""How fast a process can take memory. The guard looks again before that could reach the limit."""


def start_memory_guard(agent: int, root: Path = Path("/")) -> None:
    """Watch this process's descendants, other than the agent, in a thread, if their cgroup needs it."""
    try:
        group = (root / "proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        folder = root / "sys/fs/cgroup" / group
        if (folder / "memory.oom.group").read_text().strip() != "1":
            return
        limit = int((folder / "memory.max").read_text())
    except (OSError, ValueError):
        return  # Not cgroup v2, or no limit.
    margin = min(int(limit * _MARGIN_SHARE), _LARGEST_MARGIN)
    threading.Thread(target=_watch, args=(agent, root, margin), daemon=True).start()


def _watch(agent: int, root: Path, margin: int) -> None:
    from fabric_kernel.agent.chunks.memory import available_memory, memory_of

    while (free := available_memory(root)) is not None:
        if free >= margin:
            time.sleep(min(max((free - margin) / _BYTES_PER_SECOND, 0.01), 1.0))
        elif victim := max(set(descendants(os.getpid())) - {agent}, key=memory_of, default=None):
            send_signal(victim, signal.SIGKILL)
            # Its memory is free only when it has ended, and until then another would be killed for nothing.
            while victim in descendants(os.getpid()):
                time.sleep(0.02)
        else:
            time.sleep(0.1)
