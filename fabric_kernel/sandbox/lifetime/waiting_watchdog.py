"""Starts the watchdog of one sandbox, which sets to work when this process lets go of its pipe."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys

from fabric_kernel.common.windows import OWN_CONSOLE, as_orphan
from fabric_kernel.config.home import fabric_home, home_folder

# Waiting costs only a shell. Its parent leaves at once, because VS Code signals every descendant.
_WAIT_THEN_RUN = 'exec 3<&0; (trap "" HUP INT; read -r dismissed <&3 || exec "$@" 3<&-) &'
_MAX_LOG = 1 << 20


class WaitingWatchdog:
    """The record names the one that is in charge, so that earlier ones stand down."""

    def __init__(self, key: str, module: str = "fabric_kernel.sandbox.watchdog") -> None:
        """`key` is a sandbox's id, or whatever else `module` watches."""
        self.name = os.urandom(4).hex()
        command = [sys.executable, "-P", "-m", module, key, self.name]
        if sys.platform == "win32":
            command = as_orphan([*command, "--wait"])
        else:
            command = ["/bin/sh", "-c", _WAIT_THEN_RUN, "fabric-watchdog", *command]
        log = home_folder("logs") / "watchdog.log"
        with log.open("wb" if log.exists() and log.stat().st_size > _MAX_LOG else "ab") as output:
            starter = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                cwd=os.path.abspath(os.sep),
                env={**os.environ, "FABRIC_HOME": str(fabric_home())},
                start_new_session=True,
                creationflags=OWN_CONSOLE,
            )
        assert starter.stdin
        self._pipe = starter.stdin
        starter.wait()

    def start(self) -> None:
        """Let it do what the record says, as if this process had died."""
        self._pipe.close()

    def dismiss(self) -> None:
        """Let it exit without doing anything. Harmless if it has been started or dismissed."""
        with contextlib.suppress(OSError, ValueError), self._pipe:
            self._pipe.write(b"\n")
