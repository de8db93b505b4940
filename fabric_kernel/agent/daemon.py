"""Starts the agent apart from any connection, under a parent that clears up after it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
from typing import Any

from fabric_kernel.agent.descriptors import Admit
from fabric_kernel.common.layout import FOLDER_REMOVED, Layout
from fabric_kernel.common.processes import adopt_orphans, kill_descendants
from fabric_kernel.common.wire.greeting import Start

_PIPE_SIZE = 1 << 20


def start_daemon(layout: Layout, start: Start) -> None:
    """Returns once the agent's socket accepts connections."""
    layout.make_folders()
    with contextlib.suppress(FileNotFoundError):
        os.unlink(layout.agent_socket)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(layout.agent_socket)
        listener.listen()
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if not os.fork():
                _supervise(layout, listener, start)
        finally:
            os._exit(0)


def _supervise(layout: Layout, listener: socket.socket, start: Start) -> None:
    os.chdir("/")
    null = os.open(os.devnull, os.O_RDWR)
    log = os.open(os.path.join(layout.private, "agent.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for source, standard in ((null, 0), (null, 1), (log, 2)):
        os.dup2(source, standard)
    # A shell leaves SIGINT ignored in its background jobs, and cells would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    parent = os.getpid()
    if not (agent := os.fork()):
        serve(layout, listener, parent, start, _admit)
    adopt_orphans()  # Beside the agent's start, and long before a cell could leave one.
    listener.close()
    # Imported after the fork, so that the agent's start does not wait for it.
    from fabric_kernel.agent.memory_guard import start_memory_guard

    start_memory_guard(agent)
    while (ended := os.wait())[0] != agent:
        pass
    kill_descendants(parent)
    if os.waitstatus_to_exitcode(ended[1]) == FOLDER_REMOVED:
        from fabric_kernel.common.files.removal import remove_tree

        remove_tree(layout.private)


def _admit(caller: socket.socket) -> tuple[dict[str, Any], int, int]:
    data, (stdin, stdout), _, _ = socket.recv_fds(caller, 1 << 16, 2)
    for descriptor in (stdin, stdout):
        os.set_blocking(descriptor, False)
        os.set_inheritable(descriptor, False)
        with contextlib.suppress(OSError, AttributeError):
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
    return json.loads(data), stdin, stdout


def serve(layout: Layout, listener: socket.socket, parent: int, start: Start, admit: Admit) -> None:
    try:
        from fabric_kernel.agent.kernel.interpreter import start_ahead

        spare = start_ahead(layout) if start == "for a kernel" else None

        import asyncio

        from fabric_kernel.agent.server import Agent
        from fabric_kernel.common.garbage import start_collecting

        start_collecting()
        asyncio.set_event_loop(loop := asyncio.SelectorEventLoop())  # Windows's default can't watch ZeroMQ.
        loop.run_until_complete(Agent(layout, parent, spare, revived=start == "again").serve(listener, admit))
    except BaseException:
        import traceback

        traceback.print_exc()
    finally:
        os._exit(0)
