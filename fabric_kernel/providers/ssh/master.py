"""An `ssh` control master of Fabric's own, which lives for as long as some process holds it.

Holding is keeping a FIFO open, so a holder that is killed lets go too. A login that the user typed for is
shared with Fabric's other processes, and outlasts its last holder long enough for the watchdog to take it.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from fabric_kernel.config.home import home_folder
from fabric_kernel.providers.ssh.route import Route

LINGER_SECONDS = 20

# Stdin is the FIFO. Each holder writes one line to it, and it reads as ended while nobody holds it.
# `cat` drains stderr after Fabric has stopped reading, so that a proxy command which logs gets no SIGPIPE.
_SUPERVISOR = """
folder=$1 linger=$2; shift 2
finish() { trap '' TERM; kill 0; rm -rf "$folder"; wait; exit; }
trap finish TERM
{
    "$@" </dev/null 2>&1 >&3 3>&- | { trap '' PIPE; cat >&2; exec cat >/dev/null 2>&1; } 3>&- &
} 3>&1 >/dev/null
exec >/dev/null 2>&1
while read -r _; do
    while read -r _; do :; done
    [ -e "$folder/shared" ] && [ -e "$folder/control" ] && sleep "$linger"
done
finish
"""


class Master:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.socket = folder / "control"
        self._holding: int | None = None
        self._supervisor: subprocess.Popen[bytes] | None = None

    @classmethod
    def new(cls) -> Master:
        # A socket's path allows about a hundred bytes, which macOS's own temporary folder nearly fills.
        parent = "/tmp" if os.access("/tmp", os.W_OK) else None
        return cls(Path(tempfile.mkdtemp(prefix="fabric-ssh-", dir=parent)))

    @classmethod
    def shared_for(cls, route: Route) -> Master | None:
        """Hold the master that another sandbox or process has shared for this route, if it still runs."""
        try:
            master = cls(_pointer(route).readlink())
            if master.folder.lstat().st_uid != os.getuid():
                return None
            master._hold()
        except OSError:
            return None
        return master

    def start(self, argv: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Run `argv`, which is `ssh`. The caller reads and closes its stdout and stderr."""
        os.mkfifo(self.folder / "holders", 0o600)
        with open(os.open(self.folder / "holders", os.O_RDONLY | os.O_NONBLOCK), "rb") as holders:
            self._hold()
            os.set_blocking(holders.fileno(), True)
            # Its own session keeps it from Jupyter's interrupts, and keeps `ssh` from asking on a terminal.
            self._supervisor = subprocess.Popen(
                ["/bin/sh", "-c", _SUPERVISOR, "sh", self.folder, str(LINGER_SECONDS), *argv],
                stdin=holders,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=env,
                start_new_session=True,
            )
        return self._supervisor

    def share(self, route: Route) -> None:
        (self.folder / "shared").touch()
        draft = _pointer(route).with_suffix(f".{self.folder.name}")
        draft.symlink_to(self.folder)
        draft.replace(_pointer(route))

    async def release(self) -> None:
        """Stop holding it. One that is not shared ends at once, with its jump hosts and proxy commands."""
        holding, self._holding = self._holding, None
        supervisor, self._supervisor = self._supervisor, None
        if supervisor and not (self.folder / "shared").exists() and supervisor.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # It has just ended.
                os.killpg(supervisor.pid, signal.SIGTERM)
        if holding is not None:
            os.close(holding)
        if supervisor and (self.folder / "shared").exists():
            threading.Thread(target=supervisor.wait, daemon=True).start()
        elif supervisor:
            await asyncio.to_thread(supervisor.wait)
            shutil.rmtree(self.folder, ignore_errors=True)

    def _hold(self) -> None:
        self._holding = os.open(self.folder / "holders", os.O_WRONLY | os.O_NONBLOCK)
        os.write(self._holding, b"\n")


def _pointer(route: Route) -> Path:
    return home_folder("ssh") / hashlib.sha256(repr(route).encode()).hexdigest()[:16]
