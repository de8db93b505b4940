"""Lets a handoff's target import the slowest common libraries while the source is still saving."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys

from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.shell.context import Context
from fabric_kernel.common.state.context import silenced, undisturbed
from fabric_kernel.common.state.process.environment import UNCARRIED
from fabric_kernel.common.state.session import session_of
from fabric_kernel.common.state.shadows import libraries_first

# Others, such as torch, care what was imported before them.
_LIBRARIES = ("numpy", "pandas")


@shell_requests.libraries.handler
def libraries(context: Context) -> list[str]:
    session = session_of(context.shell)
    changed = {name for name, _ in os.environ.items() ^ session.first_environment.items()}
    if changed.difference(UNCARRIED) or set(sys.path) != set(session.first_path):
        return []
    return [name for name in _LIBRARIES if name in sys.modules]


@shell_requests.import_libraries.handler
def import_libraries(context: Context, names: list[str]) -> None:
    with libraries_first(session_of(context.shell)), undisturbed(), silenced():
        importlib.import_module("fabric_kernel.common.state.loader")
        for name in _LIBRARIES:
            if name in names:
                # The load imports it again, and reports the error.
                with contextlib.suppress(ImportError):
                    importlib.import_module(name)
