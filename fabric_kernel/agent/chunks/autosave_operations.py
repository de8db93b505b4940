"""The kernel's part of an autosave: a frozen copy of the process saves it, or else a careful walk does."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import signal
import sys
from typing import Any

from fabric_kernel.agent.chunks.frozen import OUTCOME_FILE, SAVE_SIGNAL
from fabric_kernel.common import fork, state
from fabric_kernel.common.errors import describe_failure
from fabric_kernel.common.requests import chunks as chunks_requests
from fabric_kernel.common.requests.chunks import Outcome
from fabric_kernel.common.shell.context import Context
from fabric_kernel.common.state.session import session_of

# Their objects are read by a pool of threads, which a copy lacks.
_THREADED_LIBRARIES = ("polars", "jax", "tensorflow")
_GPU_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg", "/dev/dri/render", "/dev/accel")
_LONGEST_FREEZE = 24 * 3600


@chunks_requests.freeze.handler
def freeze(context: Context, agent_pid: int, folder: str, limit: int) -> int | None:
    def save_when_told() -> None:
        if signal.sigtimedwait({SAVE_SIGNAL}, _LONGEST_FREEZE):
            os.nice(5)
            fork.use_temporary_folder(folder)
            _mute(context.shell)
            with open(os.path.join(folder, OUTCOME_FILE), "w") as file:
                json.dump(_attempt(Context(context.shell, context.layout, lambda text: None), limit), file)

    if not fork.can_fork() or os.getppid() != agent_pid or _needs_the_kernel():
        return None
    try:
        return fork.run_in_copy(save_when_told, as_sibling=True)
    except OSError:  # A limit on processes or memory.
        return None


@chunks_requests.save_unnoticed.handler
def save_unnoticed(context: Context, limit: int) -> Outcome:
    from fabric_kernel.common.state import unnoticed

    if thread := unnoticed.thread_in_own_code(session_of(context.shell)):
        return {"thread": thread}
    token = unnoticed.is_required.set(True)
    try:
        return _attempt(context, limit)
    finally:
        unnoticed.is_required.reset(token)


@chunks_requests.warm_up.handler
def warm_up(context: Context) -> None:
    class Nowhere:
        def put(self, data: bytes | memoryview) -> list[str]:
            return []

    importlib.import_module("fabric_kernel.agent.chunks.operations")
    state.save(context.shell, Nowhere(), [])


def _attempt(context: Context, limit: int) -> Outcome:
    from fabric_kernel.agent.chunks.operations import OverLimitError, save_within

    try:
        return {"saved": save_within(context, None, limit)}
    except OverLimitError:
        return {"too_large": True}
    except Exception as error:
        return {"error": describe_failure(error)["error"]}


def _needs_the_kernel() -> bool:
    """Whether variables may be on a GPU, or behind threads, where only the kernel itself can read them."""
    if any(name in sys.modules for name in _THREADED_LIBRARIES):
        return True
    for descriptor in fork.users_descriptors():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(_GPU_DEVICES):
                return True
    return False


def _mute(shell: Any) -> None:
    """In a child, ipykernel sends what is printed or displayed to the notebook over a new connection."""
    from ipykernel.iostream import OutStream

    def nothing(*_: Any, **__: Any) -> None:
        pass

    OutStream._schedule_flush = OutStream.flush = OutStream._flush = nothing
    OutStream._is_master_process = lambda _: True
    shell.kernel.session.send = nothing
