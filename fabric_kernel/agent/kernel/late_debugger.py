"""Leaves debugpy unimported until a frontend asks for the debugger: it is a sixth of ipykernel's start."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

_MODULE = "ipykernel.debugger"


class LateDebugger:
    """Stands where ipykernel keeps its debugger, and remembers how that was to be made."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._arguments, self._options = arguments, options
        self._replaced = asyncio.Event()

    async def handle_stopped_event(self) -> None:
        """ipykernel calls this in a loop from its start."""
        await self._replaced.wait()

    def replace_in(self, kernel: Any) -> None:
        own_hook = sys.breakpointhook
        module = importlib.import_module(_MODULE)
        if own_hook is not _ignore_breakpoint:
            sys.breakpointhook = own_hook
        if module._is_debugpy_available:
            kernel.debugger = module.Debugger(*self._arguments, **self._options)
            self._replaced.set()


def _ignore_breakpoint(*arguments: Any, **options: Any) -> None:
    """What debugpy's hook does while no debugger is attached."""


@contextlib.contextmanager
def debugger_put_off() -> Iterator[None]:
    """A kernel made in this block gets a `LateDebugger`, unless its ipykernel has imported the real one."""
    if _MODULE in sys.modules or not importlib.util.find_spec("debugpy"):
        yield
        return
    stand_in = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    vars(stand_in).update(_is_debugpy_available=True, Debugger=LateDebugger)
    # The import would do both. Done later, they would pass for changes that a cell made.
    os.environ.setdefault("PYDEVD_USE_FRAME_EVAL", "NO")
    sys.breakpointhook = _ignore_breakpoint
    try:
        yield
    finally:
        del sys.modules[_MODULE]
