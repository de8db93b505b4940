"""Faults that a cell can bring about on any provider, and a look at what a sandbox left behind."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import psutil

from fabric_kernel.config.home import home_folder

CUT_THE_LINK = """\
def cut_the_link():
    # Ends the processes whose stdin this sandbox's agent reads. Returns how many there were.
    import glob, os

    def leads_to(path):
        try:
            return os.readlink(path)
        except OSError:
            return os.devnull

    agent = os.getppid()
    read = {leads_to(path) for path in glob.glob(f"/proc/{agent}/fd/*")} - {os.devnull}
    carriers = [int(path.split("/")[2]) for path in glob.glob("/proc/[0-9]*/fd/0") if leads_to(path) in read]
    for pid in carriers:
        try:
            os.kill(pid, 9)
        except ProcessLookupError:
            pass
    return len(carriers)
"""

SEGFAULT = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.kill(os.getpid(), 11)"


def start_daemon(mark: str) -> str:
    """A cell that leaves a process which only the end of the sandbox stops."""
    loop = "while sleep 1; do :; done"
    return f"""import os; os.system('set -m; sh -c "{loop}" {mark} </dev/null >/dev/null 2>&1 &');"""


def leftovers(*marks: str) -> list[str]:
    """What this computer still has of sandboxes: records, and what bears one of these ids or marks."""
    found = [f"the record {name}" for name in os.listdir(home_folder("sandboxes"))]
    for mark in marks:
        for pattern in (f"{mark}-*", f"fabric-keepers-*/*{mark}*"):
            found += map(str, Path("/tmp").glob(pattern))
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(mark in " ".join(process.cmdline()) for mark in marks):
                found.append(f"process {process.pid}: {' '.join(process.cmdline())[-200:]}")
    return found
