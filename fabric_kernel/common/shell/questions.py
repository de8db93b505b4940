"""Operations that only look at the kernel."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from typing import Any

from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.shell.context import Context

_MAX_TEXT = 1 << 16
# Threads that these start wait for work; they are not work.
_PLUMBING = ("ipykernel", "IPython", "debugpy", "pydevd", "_pydev", "tqdm", "zmq", "fabric_kernel", "tornado")


@shell_requests.look_up.handler
def look_up(context: Context, names: list[str]) -> shell_requests.Surroundings:
    namespace = context.shell.user_ns
    try:
        folder = os.getcwd()
    except OSError:
        folder = None
    values = {name: str(namespace[name])[:_MAX_TEXT] for name in names if name in namespace}
    return {"folder": folder, "values": values}


@shell_requests.background_work.handler
def background_work(context: Context) -> int:
    tasks = [task for task in asyncio.all_tasks() if not _is_plumbing(_task_module(task))]
    return len(tasks) + sum(map(_is_at_work, threading.enumerate()))


def _is_plumbing(module: str) -> bool:
    return module.startswith(_PLUMBING)


def _task_module(task: asyncio.Task[Any]) -> str:
    frame = getattr(task.get_coro(), "cr_frame", None)
    return frame.f_globals.get("__name__", "") if frame else "ipykernel"


def _is_at_work(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    if thread is threading.main_thread() or frame is None:
        return False
    if frame.f_code.co_name == "_worker" and frame.f_globals.get("__name__") == "concurrent.futures.thread":
        return False
    owner = getattr(thread, "_target", None) or type(thread)
    return not _is_plumbing(getattr(owner, "__module__", None) or "")
