"""Keeps the debugger on the user's code: out of Fabric's own work, and in cells that were split."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

_LISTEN = "import debugpy;debugpy.listen("


def without_import(code: str) -> str:
    """ipykernel starts its debugger with a cell, whose import would pass for one of the user's variables."""
    return "__import__('debugpy').listen(" + code[len(_LISTEN) :] if code.startswith(_LISTEN) else code


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """A breakpoint or an exception must not pause a save, which no cell is waiting for."""
    # The control thread may be halfway through importing it.
    debugger = getattr(sys.modules.get("pydevd"), "get_global_debugger", lambda: None)()
    if not debugger:
        yield
        return
    debugger.disable_tracing()
    try:
        yield
    finally:
        debugger.enable_tracing()


@contextlib.contextmanager
def named_after(shell: Any, piece: str, cell: str) -> Iterator[None]:
    """Compile `piece` under the file name of the whole `cell`, which is where its breakpoints are."""
    usual = shell.compile.get_code_name
    shell.compile.get_code_name = lambda raw, *rest: usual(cell if raw == piece else raw, *rest)
    try:
        yield
    finally:
        del shell.compile.get_code_name
