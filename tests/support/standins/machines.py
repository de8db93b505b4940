"""What a stand-in hands out as a machine: a private home, and every process started with it."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import psutil

from fabric_kernel.common.layout import socket_folder

MARK = "STANDIN_MACHINE"


def processes_marked(name, value):
    """Live processes whose environment holds that value, daemons included."""
    found = []
    # `process_iter` remembers processes, and then refuses to signal a later one with the same id.
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(pid)).environ().get(name) == value and pid != os.getpid():
                found.append(process)
    return found


class FakeMachine:
    """All its state is the folder, so a fake executable can open the same machine on each call."""

    def __init__(self, folder):
        self.home = Path(folder)
        self.home.mkdir(parents=True, exist_ok=True)

    @property
    def env(self):
        """The whole environment for a process on this machine. Start it with `cwd=self.home`."""
        path = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
        usual = {"HOME": str(self.home), "TMPDIR": str(self.home), "PATH": path, "LANG": "C.UTF-8"}
        return {**usual, "PIP_NO_INDEX": "1", MARK: str(self.home)}

    def processes(self):
        return processes_marked(MARK, str(self.home))

    def _each(self, action):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                action(process)

    def pause(self):
        self._each(psutil.Process.suspend)

    def resume(self):
        self._each(psutil.Process.resume)

    def end_processes(self):
        while self.processes():
            self._each(psutil.Process.kill)

    def destroy(self):
        self.end_processes()
        # A real machine takes its /tmp along.
        for sandbox in self.home.glob(".cache/fabric-kernel/sandboxes/*"):
            shutil.rmtree(socket_folder(sandbox.name), ignore_errors=True)
        shutil.rmtree(self.home, ignore_errors=True)
