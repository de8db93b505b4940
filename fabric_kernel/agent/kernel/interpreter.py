"""Starts the kernel's interpreter, which imports ipykernel and then waits to be told the rest.

It imports no asyncio, so that the agent can do this first and import its own modules meanwhile.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from typing import Any

from fabric_kernel.agent import descriptors
from fabric_kernel.common.layout import Layout
from fabric_kernel.common.processes import send_signal

_LAUNCH = os.path.join(os.path.dirname(__file__), "launch.py")
# Nothing that is read while Python and ipykernel start.
_READ_LATER = ("PIP_", "UV_", "PATH", "IPYTHONDIR", "MPLCONFIGDIR", "JPY_SESSION_NAME", "FABRIC_")
# With one hash seed in every kernel, `hash` and the order of sets mean the same after any move or restore.
_DEFAULTS = {"PYDEVD_DISABLE_FILE_VALIDATION": "1", "PYTHONHASHSEED": "0"}


class Interpreter:
    def __init__(self, python: str, env: dict[str, str], folder: str) -> None:
        self._python, self._env = python, env
        progress, *theirs = os.pipe()
        self.progress = descriptors.readable(progress)
        """Where operations write their progress."""
        if sys.platform == "win32":
            their_end, ours = os.pipe()
            self._signals = open(ours, "wb", buffering=0)  # noqa: SIM115
            theirs.append(their_end)
        self._pipes, inheritance = _inheritance(*theirs)
        try:
            self.child = subprocess.Popen(
                [python, _LAUNCH],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=_DEFAULTS | env,
                start_new_session=True,
                **inheritance,
            )
        finally:
            for pipe in theirs:
                os.close(pipe)
        # When memory runs out the kernel should go, not the agent that can report it.
        with contextlib.suppress(OSError), open(f"/proc/{self.child.pid}/oom_score_adj", "w") as score:
            score.write("500")

    def suits(self, python: str, env: dict[str, str]) -> bool:
        differing = {name for name, _ in env.items() ^ self._env.items()}
        return python == self._python and all(name.startswith(_READ_LATER) for name in differing)

    def begin(self, env: dict[str, str], **setup: Any) -> None:
        """Let it become a kernel. If it has died, its output says why."""
        later = {name: value for name, value in env.items() if name.startswith(_READ_LATER)}
        assert self.child.stdin
        with contextlib.suppress(OSError), self.child.stdin as pipe:
            pipe.write(json.dumps({**setup, "env": later, "pipes": self._pipes}).encode())

    def signal(self, number: int) -> None:
        """An interrupt goes to the whole group, so that what a cell started with `!` stops too."""
        if sys.platform == "win32":
            with contextlib.suppress(OSError):  # It has ended.
                self._signals.write(bytes([number]))
        else:
            send_signal(-self.child.pid if number == signal.SIGINT else self.child.pid, number)

    def discard(self) -> None:
        with self.child:
            self.child.kill()
        descriptors.close(self.progress)


def _inheritance(*pipes: int) -> tuple[list[int], dict[str, Any]]:
    """The numbers that a child knows these by, and the arguments of `Popen` that give them to it."""
    if sys.platform != "win32":
        return [*pipes], {"pass_fds": pipes}
    import msvcrt

    handles = [msvcrt.get_osfhandle(pipe) for pipe in pipes]
    for handle in handles:
        os.set_handle_inheritable(handle, True)
    return handles, {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})}


def start_ahead(layout: Layout) -> Interpreter | None:
    """The interpreter that the host will ask for, where this one needs no base layer to run a kernel."""
    from fabric_kernel.agent.packages.layer import Layer
    from fabric_kernel.common.packages.interpreter import describe

    if "PYTHONPATH" in os.environ:
        return None  # It may be relative to the notebook's folder, which is not known yet.
    facts = describe()
    if not {"ipykernel", "xxhash"} <= set(facts["has"]) or not ("pip" in facts["has"] or facts["pip_wheel"]):
        return None
    layer, env = Layer(layout.layer, facts, None), dict(os.environ)
    try:
        layer.make(None)
        return Interpreter(layer.python, env | layer.environment(env, layout), layout.workspace)
    except OSError:
        return None  # The usual way meets it again, and can tell the user.
