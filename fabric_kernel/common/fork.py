"""A copy of this process that the original does not notice. Linux only.

`os.fork` runs libraries' at-fork handlers in the original: OpenBLAS stops its threads, which can hang a
thread that is using them, and JAX prints a warning. The bare system call runs nothing there. In return the
copy may find a lock held for good, so whoever waits for a copy must be ready to give up on it.
"""

from __future__ import annotations

import _imp
import contextlib
import functools
import gc
import itertools
import json
import operator
import os
import select
import signal
import stat
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

_CLONE_NUMBERS = {"x86_64": 56, "aarch64": 220, "riscv64": 220, "ppc64le": 120}
_CLONE_PARENT = 0x8000
_PR_SET_PDEATHSIG = 1
_MASK_BYTES = 128
_ISOLATION_WAIT_MS = 1000
_STALLED_SECONDS = 3.0

is_copy = False
"""Whether this process is a copy, in which objects may be changed freely."""

_own_descriptors: set[str] = set()
_own_threads = 1
_first_temporary_folder = ""


def temporary_folder() -> str:
    """The original's folder for temporary files, which a copy may have replaced with its own."""
    return _first_temporary_folder or tempfile.gettempdir()


def use_temporary_folder(folder: str) -> None:
    """In a copy, put temporary files where they can be removed after it has been killed."""
    global _first_temporary_folder
    _first_temporary_folder, tempfile.tempdir = temporary_folder(), folder


def note_kernels_own() -> None:
    """Record the kernel's descriptors and threads before any cell runs, to tell the user's from them."""
    global _own_threads
    if not _own_descriptors and can_fork():
        _own_descriptors.update(users_descriptors())
        # A page may have made a subshell already. That runs the user's code, and may be deleted.
        subshells = sum(type(each).__name__ == "SubshellThread" for each in threading.enumerate())
        _own_threads = len(sys._current_frames()) - subshells


def users_descriptors() -> set[str]:
    new = set(os.listdir("/proc/self/fd")) - _own_descriptors
    return {each for each in new if os.path.lexists(f"/proc/self/fd/{each}")}  # The listing had one too.


@functools.cache
def can_fork() -> bool:
    if sys.platform != "linux" or os.uname().machine not in _CLONE_NUMBERS or sys.maxsize < 1 << 32:
        return False
    try:
        import ctypes
    except ImportError:
        return False
    is_free_threaded = "t" in sys.abiflags and sysconfig.get_config_var("Py_GIL_DISABLED")
    return (
        not is_free_threaded
        and hasattr(ctypes.pythonapi, "PyOS_AfterFork_Child")
        and os.path.isdir("/proc/self/fd")
    )


def run_in_copy(work: Callable[[], object], *, as_sibling: bool = False, keep: int = -1) -> int:
    """Start a copy that does `work` and ends, and return its process id.

    The copy blocks every signal, can only read the files that are open here, and holds no socket or pipe but
    `keep`. With `as_sibling` its parent is this process's, so it outlives a crash and no `wait` here sees it.
    """
    import ctypes
    import random

    original, random_state = os.getpid(), random.getstate()
    shares_files = bool(users_descriptors())
    isolated, isolating = os.pipe()
    try:
        # The GIL stays held, so no thread moves a file's position before the copy has read it.
        watched = (ctypes.c_int * 2)(isolated, select.POLLIN)
        wait = functools.partial(_libc().poll, watched, 1, _ISOLATION_WAIT_MS if shares_files else 0)
        pid, _kept_alive = _clone(signal.SIGCHLD | (_CLONE_PARENT if as_sibling else 0), wait)
        if pid == 0:
            random.setstate(random_state)  # Python reseeds it in a child.
            _become_copy(work, isolating, keep)
        if pid < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return pid
    finally:
        if os.getpid() != original:
            os._exit(1)
        os.close(isolated)
        os.close(isolating)


def ask_copy(question: Callable[[], Any]) -> Any:
    """The JSON answer of `question`, which may change any object because it runs in a copy.

    Raises `ChildProcessError` if the question fails or the copy stalls.
    """
    reading, writing = os.pipe()

    def answer() -> None:
        with open(writing, "w") as pipe:
            try:
                pipe.write(json.dumps({"answer": question()}))
            except Exception as error:
                pipe.write(json.dumps({"error": str(error)}))

    with open(reading, "rb") as pipe:
        try:
            pid = run_in_copy(answer, keep=writing)
        finally:
            os.close(writing)
        try:
            poller, watch = select.poll(), StallWatch(pid)
            poller.register(pipe)
            while not poller.poll(200):
                if watch.has_stalled():
                    raise ChildProcessError("another thread was using it")
            outcome = json.loads(pipe.read() or '{"error": "its library crashed"}')
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):  # A cell may ignore SIGCHLD.
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    if "error" in outcome:
        raise ChildProcessError(outcome["error"])
    return outcome["answer"]


class StallWatch:
    """Tells a copy that waits for a lock or a thread that it lacks from one that is only slow."""

    def __init__(self, pid: int) -> None:
        self._pid, self._last_awake = pid, time.monotonic()

    def has_stalled(self) -> bool:
        """Call it several times a second."""
        if _is_awake(self._pid):
            self._last_awake = time.monotonic()
        return time.monotonic() - self._last_awake > _STALLED_SECONDS


def _is_awake(pid: int) -> bool:
    """Whether a thread of this process, or of a child of it, is running or waiting for a disk."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/stat", "rb") as status:
                if status.read().rpartition(b")")[2].split()[0] in b"RD":
                    return True
        with open(f"/proc/{pid}/task/{pid}/children") as children:
            return any(_is_awake(int(child)) for child in children.read().split())
    return False


@functools.cache
def _libc() -> Any:
    """Calls through it keep the GIL."""
    import ctypes

    return ctypes.PyDLL(None, use_errno=True)


def _clone(flags: int, wait: Callable[[], object]) -> tuple[int, object]:
    """Returns what `fork` would, and objects that the copy must keep alive. The original calls `wait`.

    Iterators chain all the steps, without any bytecode in between. In the copy, bytecode could hand the GIL
    to a thread that it lacks. In the original it could raise an interrupt, and leave signals blocked.
    """
    import ctypes

    call = operator.methodcaller("__call__")
    usual_mask = ctypes.create_string_buffer(_MASK_BYTES)
    set_mask = functools.partial(_libc().pthread_sigmask, int(signal.SIG_SETMASK))
    # `PyOS_AfterFork_Child` releases the import lock in the copy.
    before = [_imp.acquire_lock, gc.disable, functools.partial(set_mask, b"\xff" * _MASK_BYTES, usual_mask)]
    after = [wait, functools.partial(set_mask, usual_mask, None), _imp.release_lock]
    after += [gc.enable] if gc.isenabled() else []
    steps: list[Any] = [ctypes.pythonapi.PyOS_AfterFork_Child]
    if len(sys._current_frames()) > _own_threads:
        # That step frees other threads' locals, and closing a connection could roll back a database's file.
        steps.insert(0, gc.get_objects)
    arguments = [ctypes.c_long(number) for number in (_CLONE_NUMBERS[os.uname().machine], flags, 0, 0, 0, 0)]
    pids, again = itertools.tee(itertools.starmap(_libc().syscall, [arguments]))
    runs: list[Any] = [functools.partial(list, map(call, each)) for each in (before, steps, after)]
    first, in_copy, in_original = runs
    branches: Any = map({0: in_copy}.get, again, [in_original])
    _, pid, kept_alive = next(zip(map(call, [first]), pids, map(call, branches), strict=False))
    return pid, kept_alive


def _become_copy(work: Callable[[], object], isolating: int, keep: int) -> NoReturn:
    global is_copy
    is_copy = True
    _isolate_descriptors({isolating, keep})
    with contextlib.suppress(BrokenPipeError):  # The original did not need to wait.
        os.write(isolating, b".")
    os.close(isolating)
    os.setpgid(0, 0)  # The kernel's group is killed when the kernel ends.
    _libc().prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    work()
    os._exit(0)


def _isolate_descriptors(spared: set[int]) -> None:
    """Give each file a read-only descriptor with a position of its own, and lead the others to /dev/null."""
    descriptors = list(map(int, os.listdir("/proc/self/fd")))
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(descriptors) - spared - {null}:
        try:
            is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
            position = os.lseek(descriptor, 0, os.SEEK_CUR) if is_file else 0
            private = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY) if is_file else null
        except OSError:  # It is closed, or it can't be read.
            private = null
        os.dup2(private, descriptor)
        if private != null:
            os.close(private)
            os.lseek(descriptor, position, os.SEEK_SET)
    os.close(null)
