"""Kills a sandbox's largest process just below the memory limit, where Linux would kill them all at it.

Kubernetes asks for that on cgroup v2 (`memory.oom.group`). The agent, its autosaves and the pod's files
would then die with the cell that used too much.
"""

from __future__ import annotations

import os
import signal
import time

from fabric_kernel.common.processes import descendants, send_signal

_MARGIN_SHARE = 0.05
_LARGEST_MARGIN = 256 << 20
_BYTES_PER_SECOND = 4 << 30
"""How fast a process can take memory. The guard looks again before that could reach the limit."""


def start_memory_guard(agent: int, root: str = "/") -> None:
    """Watch this process's descendants, other than the agent, in a thread, if their cgroup needs it."""
    try:
        folder = f"{root}/sys/fs/cgroup/{_read(f'{root}/proc/self/cgroup').rpartition('0::/')[2]}"
        if _read(f"{folder}/memory.oom.group") != "1":
            return
        limit = int(_read(f"{folder}/memory.max"))
    except (OSError, ValueError):
        return  # Not cgroup v2, or no limit.
    import threading  # Not before, nor pathlib: on most machines this only competes with the kernel's start.

    margin = min(int(limit * _MARGIN_SHARE), _LARGEST_MARGIN)
    threading.Thread(target=_watch, args=(agent, root, margin), daemon=True).start()


def _read(path: str) -> str:
    with open(path) as file:
        return file.read().strip()


def _watch(agent: int, root: str, margin: int) -> None:
    from pathlib import Path

    from fabric_kernel.agent.chunks.memory import available_memory, memory_of

    while (free := available_memory(Path(root))) is not None:
        if free >= margin:
            time.sleep(min(max((free - margin) / _BYTES_PER_SECOND, 0.01), 1.0))
        elif victim := max(set(descendants(os.getpid())) - {agent}, key=memory_of, default=None):
            send_signal(victim, signal.SIGKILL)
            # Its memory is free only when it has ended, and until then another would be killed for nothing.
            while victim in descendants(os.getpid()):
                time.sleep(0.02)
        else:
            time.sleep(0.1)
