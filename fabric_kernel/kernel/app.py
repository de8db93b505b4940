"""The kernel's process: how it starts, and all the ways in which it is told to end."""

from __future__ import annotations

import asyncio
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from fabric_kernel.common.garbage import start_collecting
from fabric_kernel.config.folders import drop_from_import_path, find_root
from fabric_kernel.config.log import log_loop_error
from fabric_kernel.kernel.console import Console
from fabric_kernel.kernel.sockets import Sockets
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import Tasks
from fabric_kernel.supervisor.head_start import HeadStart

# Jupyter sends SIGTERM 2.5 s after it has asked a kernel to stop. The watchdog finishes what takes longer.
_CLOSE_SECONDS = 2.0
_PARENT_POLL_SECONDS = 0.5


def main() -> None:
    arguments = [word for argument in sys.argv[1:] for word in argument.split("=", 1)]
    flag = next((index for index, word in enumerate(arguments[:-1]) if word in ("-f", "--f")), None)
    if flag is None:
        sys.exit("Jupyter starts this kernel, with -f CONNECTION_FILE. Pick 'Fabric' in your notebook.")
    connection = json.loads(Path(arguments[flag + 1]).read_bytes())
    drop_from_import_path(find_root(Path.cwd()))
    sockets = Sockets(connection)
    console = Console(sockets)
    session = HostSession.of_this_kernel(console)
    session.jupyter_environment["FABRIC_CONNECTION_FILE"] = Path(arguments[flag + 1]).name
    new_loop = None
    if sys.platform == "win32":
        from fabric_kernel.kernel.windows_loop import WindowsLoop as new_loop
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(_serve(sockets, console, session))


async def _serve(sockets: Sockets, console: Console, session: HostSession) -> None:
    asyncio.get_running_loop().set_exception_handler(log_loop_error)
    _on_signal(signal.SIGINT, lambda: None)  # There is no cell to interrupt yet.
    start = HeadStart(session)
    await start.launch()
    from fabric_kernel.kernel.dispatch import Dispatcher
    from fabric_kernel.supervisor.supervisor import Supervisor

    supervisor = Supervisor(session, console)
    dispatcher = Dispatcher(console, supervisor)
    _on_signal(signal.SIGINT, dispatcher.interrupt)
    _on_signal(signal.SIGTERM, dispatcher.stopping.set)
    supervisor.take_over(start)
    sockets.open(dispatcher.receive)
    start_collecting()
    tasks = Tasks(console)
    tasks.start(dispatcher.work(), "The queue of cells")
    tasks.start(_watch_parent(dispatcher.stopping), "Watching the Jupyter server")
    await dispatcher.stopping.wait()
    await asyncio.wait([tasks.start(dispatcher.close(), "Shutting down")], timeout=_CLOSE_SECONDS)
    console.log_held_notices()
    sockets.close()
    os._exit(0)  # A thread that is busy with a file must not hold the process.


def _on_signal(number: int, act: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    try:
        loop.add_signal_handler(number, act)
    except NotImplementedError:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(act))


async def _watch_parent(stopping: asyncio.Event) -> None:
    """A Jupyter server that is killed says nothing to its kernels."""
    parent, named = os.getppid(), os.environ.pop("JPY_PARENT_PID", None)
    if not named or parent == 1:
        return
    if sys.platform == "win32":
        import _winapi

        try:  # There it names a handle, and an orphan keeps its parent's number.
            while _winapi.WaitForSingleObject(int(named), 0):
                await asyncio.sleep(_PARENT_POLL_SECONDS)
        except OSError:  # A launcher did not pass the handle on.
            return
    else:
        while os.getppid() == parent:
            await asyncio.sleep(_PARENT_POLL_SECONDS)
    stopping.set()
