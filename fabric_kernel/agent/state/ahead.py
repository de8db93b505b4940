"""Lets a handoff's target import the slowest common libraries while the source is still saving."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys

from fabric_kernel.agent.kernel.operations import Context
from fabric_kernel.agent.state.context import silenced, undisturbed
from fabric_kernel.agent.state.process.environment import UNCARRIED
from fabric_kernel.agent.state.shadows import libraries_first
from fabric_kernel.agent.state.tracking import session_of

# Others, such as torch, care what was imported before them.
_LIBRARIES = ("numpy", "pandas")


def libraries(context: Context) -> list[str]:
    """None once cells have changed `sys.path` or the environment, which an import must then see."""
    session = session_of(context.shell)
    changed = {name for name, _ in os.environ.items() ^ session.first_environment.items()}
    if changed.difference(UNCARRIED) or set(sys.path) != set(session.first_path):
        return []
    return [name for name in _LIBRARIES if name in sys.modules]


def import_libraries(context: Context, names: list[str]) -> None:
    """A failure is left for the load to meet and report."""
    with libraries_first(session_of(context.shell)), undisturbed(), silenced():
        importlib.import_module("fabric_kernel.agent.state.loading")
        for name in _LIBRARIES:
            if name in names:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
