"""A frozen copy of the kernel, a process that holds one moment and saves it when told."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import signal
import time

from fabric_kernel.common.fork import StallWatch
from fabric_kernel.common.requests.chunks import Outcome

SAVE_SIGNAL = getattr(signal, "SIGUSR1", signal.SIGTERM)  # Windows has neither it nor copies.
OUTCOME_FILE = "outcome.json"
_LONGEST_SAVE = 1800.0
_FIRST_LOOK, _LONGEST_LOOK = 0.005, 0.1


class FrozenCopy:
    """The process is the agent's child, so its id stays valid until it is reaped here."""

    def __init__(self, pid: int, folder: str) -> None:
        self.cpu_seconds = 0.0
        """What the process used in all, once it has ended."""
        self._pid: int | None = pid
        self._folder = folder

    @property
    def pid(self) -> int | None:
        return self._pid

    async def save(self) -> Outcome:
        """The copy ends, however this does."""
        assert self._pid
        try:
            os.makedirs(self._folder, exist_ok=True)
            os.kill(self._pid, SAVE_SIGNAL)
            watch, began, pause = StallWatch(self._pid), time.monotonic(), _FIRST_LOOK
            while not self._reap():
                if watch.has_stalled() or time.monotonic() - began > _LONGEST_SAVE:
                    self.cpu_seconds = time.monotonic() - began
                    return {"error": "Saving a variable did not end."}
                await asyncio.sleep(pause := min(_LONGEST_LOOK, pause * 1.2))
            with open(os.path.join(self._folder, OUTCOME_FILE)) as file:
                return json.load(file)
        except (FileNotFoundError, ValueError):
            return {"error": "The process that saves ended early, perhaps for lack of memory or disk."}
        except OSError as error:
            return {"error": f"{error.strerror}."}
        finally:
            self.discard()
            shutil.rmtree(self._folder, ignore_errors=True)

    def discard(self) -> None:
        if self._pid and not self._reap():
            os.kill(self._pid, signal.SIGKILL)
            asyncio.get_running_loop().call_later(_LONGEST_LOOK, self.discard)

    def _reap(self) -> bool:
        """Whether the process has ended."""
        if self._pid:
            try:
                ended, _, usage = os.wait4(self._pid, os.WNOHANG)
            except ChildProcessError:
                self._pid = None
            else:
                if ended:
                    self._pid, self.cpu_seconds = None, usage.ru_utime + usage.ru_stime
        return self._pid is None
