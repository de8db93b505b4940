"""Finding and ending whole trees of processes, without a dependency."""

from __future__ import annotations

import contextlib
import os
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """On Linux, keep daemons that descendants start among this process's descendants."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _parents() -> dict[int, int]:
    """Every live process's parent."""
    if not os.path.exists("/proc/self/stat"):
        import subprocess

        with subprocess.Popen(["ps", "-axo", "pid=,ppid=,state="], stdout=subprocess.PIPE, text=True) as ps:
            rows = [line.split() for line in ps.communicate()[0].splitlines()]
        return {int(row[0]): int(row[1]) for row in rows if row[2][0] != "Z" and int(row[0]) != ps.pid}
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as stat:
            state, parent = stat.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                parents[int(name)] = int(parent)
    return parents


def descendants(root: int) -> list[int]:
    if sys.platform == "win32":
        import psutil  # ipykernel needs it too. It knows when a parent's number has been used again.

        with contextlib.suppress(psutil.Error):
            return [child.pid for child in psutil.Process(root).children(recursive=True)]
        return []
    children: dict[int, list[int]] = {}
    for pid, parent in _parents().items():
        children.setdefault(parent, []).append(pid)
    found = list(children.get(root, ()))
    for pid in found:
        found += children.get(pid, ())
    return found


def kill_descendants(root: int, spare: int | None = None) -> None:
    """Stop them all first, so that none can start another or leave the tree while the rest die."""
    if sys.platform == "win32":  # Any that escape end with the agent's job.
        for pid in set(descendants(root)) - {spare}:
            send_signal(pid, signal.SIGTERM)
        return
    stopped: set[int] = set()
    while fresh := set(descendants(root)) - stopped - {spare}:
        for pid in fresh:
            send_signal(pid, signal.SIGSTOP)
        stopped |= fresh
    for pid in stopped:
        send_signal(pid, signal.SIGKILL)


def kill_tree(leader: int) -> None:
    """End a process that leads its own group, with that group and all its descendants."""
    if sys.platform == "win32":
        for pid in (leader, *descendants(leader)):
            send_signal(pid, signal.SIGTERM)
        return
    send_signal(leader, signal.SIGSTOP)
    kill_descendants(leader)
    send_signal(-leader, signal.SIGKILL)


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):  # It has ended, or is another user's.
        os.kill(pid, number)
