"""Finds what a job will import, since the host that has those packages on offer may be gone by then."""

from __future__ import annotations

import ast
import contextlib
import dis
import glob
import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from fabric_kernel.common.requests import job as job_requests
from fabric_kernel.common.shell.context import Context

_MAX_FILES = 2000
_UNREADABLE = (SyntaxError, ValueError, OSError, RecursionError)


@job_requests.install_imports.handler
def install_imports(context: Context, code: str) -> None:
    shell, workspace = context.shell, os.path.join(os.path.realpath(context.layout.workspace), "")
    waiting = list(_imported_by_source(shell.transform_cell(code)))
    for name in set(shell.user_ns) - set(shell.user_ns_hidden):
        waiting += _imported_by_value(shell.user_ns[name])
    seen: set[str] = set()
    while waiting:
        if (name := waiting.pop()) in seen or name in sys.stdlib_module_names:
            continue
        seen.add(name)
        for file in _install(name, workspace)[:_MAX_FILES]:
            with contextlib.suppress(OSError), open(file, "rb") as source:
                waiting += _imported_by_source(source.read())


def _install(module: str, workspace: str) -> list[str]:
    """Returns the module's source files if it is the project's own. Nothing is imported."""
    try:
        spec = importlib.util.find_spec(module)
        # To ask the spec of an offered package for more than its name installs it.
        paths = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    except (ImportError, ValueError):
        return []  # The job meets this itself, if it gets to that import.
    own = [path for path in paths if os.path.realpath(path).startswith(workspace) and "-packages" not in path]
    return [
        file
        for path in own
        for file in (glob.glob(f"{glob.escape(path)}/**/*.py", recursive=True) or [path])
        if file.endswith(".py")
    ]


def _imported_by_source(source: str | bytes) -> Iterator[str]:
    with contextlib.suppress(*_UNREADABLE):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _imported_by_value(value: Any) -> Iterator[str]:
    """A module, or the module of a function, class or instance. For the notebook's own, what it imports."""
    if type(value) is types.ModuleType:
        yield value.__name__.partition(".")[0]
        return
    holder = value if type(value) is types.FunctionType or issubclass(type(value), type) else type(value)
    if holder.__module__ != "__main__":
        yield str(holder.__module__).partition(".")[0]
        return
    for member in [
        holder,
        *(each for base in getattr(holder, "__mro__", ()) for each in vars(base).values()),
    ]:
        if type(member) is types.FunctionType:
            yield from _imported_by_code(member.__code__)


def _imported_by_code(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME" and instruction.argval:
            yield instruction.argval.partition(".")[0]
        elif isinstance(instruction.argval, types.CodeType):
            yield from _imported_by_code(instruction.argval)
