"""Exceptions that fail a cell with given text, and with no traceback of the host's."""

from __future__ import annotations

from typing import Any

from fabric_kernel.config.log import explain
from fabric_kernel.errors import FabricError
from fabric_kernel.reporter import printable


class CellFailure(FabricError):
    lines: list[str]

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return self.lines


def _failure(name: str, text: str, lines: list[str], *bases: type) -> CellFailure:
    # A frontend is told the name of the exception's class.
    failure: CellFailure = type(name, (CellFailure, *bases), {})(text)
    failure.lines = lines or [f"\x1b[31m{name}\x1b[0m: {text}"]
    return failure


def from_error(error: BaseException) -> CellFailure:
    if isinstance(error, CellFailure):
        return error
    if isinstance(error, KeyboardInterrupt):
        return _failure("KeyboardInterrupt", "Interrupted.", [])
    error = explain(error)
    bases = () if type(error) is FabricError else (type(error),)
    return _failure(type(error).__name__, printable(str(error)), [], *bases)


def from_reply(reply: dict[str, Any]) -> CellFailure:
    """An error in a sandbox, under its own name. It is never an instance of any class that it names."""
    name, lines = str(reply.get("ename"))[:200], reply.get("traceback")
    lines = [str(line) for line in lines] if isinstance(lines, list) else []
    return _failure(name if name.isidentifier() else "SandboxError", str(reply.get("evalue", "")), lines)
