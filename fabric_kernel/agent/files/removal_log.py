"""Notes what a sandbox's own code removes in the project, to tell that from a clean-up job's work.

Linux does not say who deleted a file. An audit hook would, but any doubles the time of `copy.deepcopy`,
and fanotify lacks the network file systems that get purged. So the kernel's `os` functions are wrapped.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import pathlib
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from fabric_kernel.common.layout import Layout

FILE_NAME = "removals"
PROGRAM_ENDED = ""
"""Stands in the log in place of a path."""
WHOLE_PROJECT = "."
"""All that is older than this entry, and gone, was removed on purpose."""
_COMMAND = re.compile(r"\b(rm|rmdir|mv)[\"',]*\s([^;&|#\n]*)")
_SCRIPT = re.compile(r"\s*%%(bash|sh|script|perl|ruby|python[23]?)\b")
_MAX_WORDS = 200


class _Observed:
    """Unlike a function it does not become a method in a class, and so stands in for a built-in one."""

    def __init__(self, function: Callable[..., Any], on_success: Callable[..., None]) -> None:
        functools.update_wrapper(self, function)
        self.__module__, self._function, self._on_success = "os", function, on_success

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        try:
            result = self._function(*arguments, **keywords)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        self._on_success(result, *arguments, **keywords)
        return result

    def __reduce__(self) -> str:
        return self._function.__name__

    def __repr__(self) -> str:
        return repr(self._function)


class RemovalLog:
    """Each entry is the time in nanoseconds, a space, a path in the project, and a NUL."""

    def __init__(self, layout: Layout) -> None:
        self._prefix = os.path.join(os.path.realpath(layout.workspace), "")
        self._file = os.path.join(layout.private, FILE_NAME)

    def stand_ins(self) -> dict[str, _Observed]:
        """By name, what takes the place of the functions in `os`."""
        observers: dict[str, Callable[..., None]] = {
            **dict.fromkeys(("remove", "unlink", "rmdir", "rename", "replace"), self._on_removal),
            **dict.fromkeys(("system", "waitpid"), self._on_wait),
        }
        return {name: _Observed(getattr(os, name), observer) for name, observer in observers.items()}

    def observe_this_process(self) -> None:
        accessor = getattr(pathlib, "_NormalAccessor", None)  # Python 3.10 keeps the functions there too.
        for name, stand_in in self.stand_ins().items():
            if getattr(os, name) in os.supports_dir_fd:
                os.supports_dir_fd.add(stand_in)
            for owner in filter(lambda owner: hasattr(owner, name), (os, accessor)):
                setattr(owner, name, stand_in)

    @contextlib.contextmanager
    def around_cell(self, code: str) -> Iterator[None]:
        self.note_named_in(code)
        try:
            yield
        finally:
            if _SCRIPT.match(code):  # IPython waits for these in another thread.
                self.note_program_ended()

    def note_named_in(self, code: str, folder: str = "") -> None:
        """Note the paths that `code` gives to `rm` or `mv`. Nothing else tells what a program removes."""
        for command, arguments in _COMMAND.findall(code)[:_MAX_WORDS]:
            words = re.findall(r"[^\s\"',()\[\]]+", arguments)[:_MAX_WORDS]
            for word in words[:-1] if command == "mv" else words:
                for path in glob.glob(os.path.join(glob.escape(folder), word)) if "\0" not in word else ():
                    self._note_path(path)

    def note_program_ended(self) -> None:
        self._write(PROGRAM_ENDED)

    def vouch_for_all(self) -> None:
        """On a disk where no one else deletes."""
        self._write(WHOLE_PROJECT)

    def _on_removal(self, _: None, path: Any = None, *__: Any, **keywords: Any) -> None:
        path = os.fsdecode(keywords["src"] if path is None else path)
        if (descriptor := keywords.get("dir_fd", keywords.get("src_dir_fd"))) is None:
            self._note_path(path)
        else:
            self._note_path(os.path.join(_folder_of(descriptor), path))

    def _on_wait(self, result: Any, *_: Any, **__: Any) -> None:
        # Worker processes note their own removals, and threads that watch a GPU start programs all night.
        caller = sys._getframe(2).f_globals.get("__name__") or ""
        is_cells = threading.current_thread() is threading.main_thread()
        if is_cells and result != (0, 0) and not caller.startswith(("multiprocessing", "fabric_kernel")):
            self.note_program_ended()

    def _note_path(self, path: str) -> None:
        folder, name = os.path.split(path.rstrip("/"))
        with contextlib.suppress(OSError):  # The current folder is gone.
            real = os.path.normpath(os.path.join(os.path.realpath(folder), name))
            if real.startswith(self._prefix):
                self._write(real.removeprefix(self._prefix))

    def _write(self, path: str) -> None:
        # On a full disk nothing is noted, and the deletion is undone like any that nobody vouches for.
        with contextlib.suppress(OSError):
            descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, b"%d %s\0" % (time.time_ns(), os.fsencode(path)))
            finally:
                os.close(descriptor)


def _folder_of(descriptor: int) -> str:
    if sys.platform != "darwin":
        return f"/proc/self/fd/{descriptor}"
    import fcntl

    return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
