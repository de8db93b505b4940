"""Starts the agent apart from any connection, in a job that ends all its processes when it ends."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import socket
import subprocess
import sys
import threading
from typing import Any

from fabric_kernel.agent.windows import descriptors
from fabric_kernel.agent.windows.port import AgentPort
from fabric_kernel.common.layout import AGENT_PID_FILE, Layout
from fabric_kernel.common.windows import OWN_CONSOLE, as_orphan
from fabric_kernel.common.wire.greeting import Start

assert sys.platform == "win32"

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_PROGRAM = f"""
import gc, importlib.util, sys
gc.disable()
spec = importlib.util.spec_from_file_location("fabric_kernel", {os.path.join(_PACKAGE, "__init__.py")!a})
sys.modules["fabric_kernel"] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
from fabric_kernel.agent.windows import daemon
daemon.main()
"""
_EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000


def start_daemon(layout: Layout, start: Start) -> None:
    """Returns once the agent's socket accepts connections."""
    layout.make_folders()
    with open(os.path.join(layout.private, "agent.log"), "ab") as log:
        starter = subprocess.Popen(
            as_orphan([sys.executable, "-I", "-c", _PROGRAM, json.dumps([layout, start])]),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=os.path.abspath(os.sep),
            creationflags=OWN_CONSOLE,
        )
    with starter:
        assert starter.stdout
        if not starter.stdout.readline():
            raise OSError(f"see {log.name}")


def carry(daemon: socket.socket, request: dict[str, Any]) -> None:
    """Pass bytes between this process's stdio and the agent, until either side ends."""

    def inward() -> None:
        descriptors.copy(lambda size: os.read(0, size), daemon.send)
        os._exit(0)

    daemon.sendall(json.dumps(request).encode() + b"\n")
    threading.Thread(target=inward, daemon=True).start()
    descriptors.copy(daemon.recv, lambda data: os.write(1, data))
    os._exit(0)


def main() -> None:
    from fabric_kernel.agent.daemon import serve

    fields, start = json.loads(sys.argv[1])
    layout = Layout(*fields)
    _end_descendants_with_this_process()
    with open(os.path.join(layout.sockets, AGENT_PID_FILE), "w") as file:
        file.write(str(os.getpid()))
    port = AgentPort(layout.agent_socket)

    def admit(caller: socket.socket) -> tuple[dict[str, Any], int, int]:
        return port.admit(caller), descriptors.adopt(caller.dup()), descriptors.adopt(caller.dup())

    os.write(1, b"ready\n")
    with contextlib.suppress(OSError), open(os.devnull, "w") as nothing:
        os.dup2(nothing.fileno(), 1)
    serve(layout, port.listener, os.getpid(), start, admit)


def _end_descendants_with_this_process() -> None:
    """The job's only handle is never closed, and no child inherits it."""
    kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    kernel32.CreateJobObjectW.restype = ctypes.c_void_p
    job = ctypes.c_void_p(kernel32.CreateJobObjectW(None, None))
    # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose flags follow two 64-bit times.
    limits = (ctypes.c_uint32 * (36 if sys.maxsize > 1 << 32 else 28))(0, 0, 0, 0, _KILL_ON_CLOSE)
    if not (
        kernel32.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        and kernel32.AssignProcessToJobObject(job, ctypes.c_void_p(-1))
    ):
        raise ctypes.WinError(ctypes.get_last_error())
