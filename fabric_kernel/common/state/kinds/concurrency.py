"""Locks, queues and each thread's own values; and what is tied to its process, which is refused."""

from __future__ import annotations

import _thread
import contextvars
import gc
import re
import sys
import threading
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds.instances import add_attributes, new_instance
from fabric_kernel.common.state.recipes import (
    Recipe,
    Unmovable,
    builder,
    call,
    call_method,
    kind_name,
    reducer,
    set_attribute,
)

# A copy of any of these would look alive, and not be.
TIED_TO_PROCESS = {
    "builtins.generator": "a generator, whose place in its code can't be saved",
    "builtins.coroutine": "a coroutine, whose place in its code can't be saved",
    "builtins.async_generator": "an asynchronous generator, whose place in its code can't be saved",
    "builtins.frame": "a stack frame",
    "threading.Thread": "a thread, which belongs to its process",
    "_socket.socket": "a socket, which belongs to its machine",
    "subprocess.Popen": "a child process, which belongs to its machine",
    "multiprocessing.BaseProcess": "a child process, which belongs to its machine",
    "multiprocessing.Pool": "a pool of workers, which belong to their machine",
    "multiprocessing._ConnectionBase": "a pipe to another process",
    "multiprocessing.SharedMemory": "shared memory, which belongs to its machine",
    "concurrent.Executor": "a pool of workers, which belong to their process",
    "distributed.Client": "a Dask client, which belongs to its process",
    "distributed.Future": "a Dask future, whose result is on its cluster until it is gathered",
    "distributed.Actor": "a Dask actor, which belongs to its cluster",
    "asyncio.AbstractEventLoop": "an event loop, which belongs to its process",
    "_asyncio.Future": "an asyncio task or future, which belongs to its event loop",
    "tempfile.TemporaryDirectory": "a temporary folder, which goes with its process",
    "_ctypes._Pointer": "a pointer into the memory of its process",
    "ctypes.c_void_p": "a pointer into the memory of its process",
    "ctypes.CDLL": "a C library loaded into its process",
}


@reducer(*TIED_TO_PROCESS, subclasses=True)
def _refuse(saving: Saving, value: Any) -> Recipe:
    raise Unmovable(
        next(filter(None, (TIED_TO_PROCESS.get(kind_name(base)) for base in type(value).__mro__)))
    )


@builder
def new_lock(is_reentrant: bool, times_held: int) -> Any:
    lock = threading.RLock() if is_reentrant else threading.Lock()
    for _ in range(times_held):
        lock.acquire()
    return lock


@reducer("_thread.lock")
def _lock(saving: Saving, lock: _thread.LockType) -> Recipe:
    if lock.locked():
        saving.notice("a lock that was held comes back held, though other threads stay behind.")
    return Recipe(new_lock, False, int(lock.locked()))


@reducer("_thread.RLock")
def _reentrant_lock(saving: Saving, lock: Any) -> Recipe:
    count = re.search(r"count=(\d+)", repr(lock))
    return Recipe(new_lock, True, int(count[1]) if count and lock._is_owned() else 0)


@reducer("threading.Condition")
def _condition(saving: Saving, condition: Any) -> Recipe:
    return Recipe(call, threading.Condition, condition._lock)


@reducer("_thread._local", subclasses=True)
def _local(saving: Saving, local: Any) -> Recipe:
    steps = [(set_attribute, *item) for item in vars(local).items()]
    return Recipe(new_instance, type(local), threading.local, steps=steps)


@reducer("queue.Queue", subclasses=True)
def _queue(saving: Saving, queue: Any) -> Recipe | None:
    if type(queue).__module__ != "queue":
        return None
    steps = [(add_attributes, "queue", queue.queue, "unfinished_tasks", queue.unfinished_tasks)]
    return Recipe(call, type(queue), queue.maxsize, steps=steps)


@reducer("_queue.SimpleQueue")
def _simple_queue(saving: Saving, queue: Any) -> Recipe:
    held = [part for part in gc.get_referents(queue) if part is not type(queue)]
    items = held if sys.version_info >= (3, 13) else held[0]
    waiting = items[len(items) - queue.qsize() :]
    return Recipe(call, type(queue), steps=[(call_method, "put", item) for item in waiting])


@reducer("_contextvars.ContextVar")
def _context_variable(saving: Saving, variable: contextvars.ContextVar[Any]) -> Recipe:
    try:
        default = [contextvars.Context().run(variable.get)]
    except LookupError:
        default = []
    steps = [(call_method, "set", variable.get())] if variable in contextvars.copy_context() else []
    return Recipe(new_context_variable, variable.name, *default, steps=steps)


@builder
def new_context_variable(name: str, *default: Any) -> contextvars.ContextVar[Any]:
    return contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)
