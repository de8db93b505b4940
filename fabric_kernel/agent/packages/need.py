"""Tells an import that a cell depends on from a library's look for something optional.

The difference is what would become of the `ImportError`: it reaches the cell, or a library swallows it.
That is read from the source of each function between the import and the cell.
"""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

_CATCHES = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_HARMLESS = (ast.Name, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Tuple, ast.List)
_OPERATORS = (ast.cmpop, ast.boolop, ast.unaryop, ast.expr_context)
# IPython shows what this swallows, in place of the chart or table that the cell asked for.
_SHOWS_THE_ERROR = "catch_format_error"

# What a function does when the import fails.
_RAISES, _RETURNS_NOTHING, _GOES_ON = "raises", "returns nothing", "goes on"


class _Step(NamedTuple):
    statement: ast.stmt
    after: list[ast.stmt]
    inner: list[ast.stmt] | None
    """Its block that holds the line."""


def importer_of(frame: FrameType | None, name: str) -> tuple[FrameType | None, str]:
    """The frame that imports, and the whole dotted name that it is after. No frame if it only looks."""
    imports = False
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "importlib",
        "_frozen_importlib",
    ):
        # Only compiled code imports from within the loader, and what that requires came with it.
        if frame.f_code.co_name in ("find_spec", "exec_module", "create_module"):
            return None, name
        if frame.f_code.co_name == "_find_and_load_unlocked":
            imports = True
            if (whole := frame.f_locals["name"]).startswith(f"{name}."):
                name = whole
        frame = frame.f_back
    return frame if imports else None, name


def is_needed(frame: FrameType | None) -> bool:
    """A cell's own `try` does not count: that import worked where the notebook started."""
    fate: str | None = _RAISES
    while frame and fate in (_RAISES, _RETURNS_NOTHING):
        if frame.f_globals.get("__name__") == "__main__":
            return fate == _RAISES and frame.f_back is not None  # The kernel's launcher has that name too.
        if frame.f_code.co_name == _SHOWS_THE_ERROR:
            return fate == _RAISES
        fate = _fate_of_error(frame) if fate == _RAISES else _fate_of_nothing(frame)
        frame = frame.f_back
    return False


def _fate_of_error(frame: FrameType) -> str | None:
    way = _way_to(frame)
    for depth, (statement, _, inner) in reversed(list(enumerate(way))):
        if (handler := _handler(statement, inner)) is not None:
            values = _plain_values(frame)
            fate = _run(handler, values) or _run(_what_follows(way[: depth + 1]), values)
            if fate != _RAISES:
                return fate
    return _RAISES


def _fate_of_nothing(frame: FrameType) -> str | None:
    """A helper has returned None for the module. Some callers check that at once, and raise."""
    way = _way_to(frame)
    match way[-1].statement if way else None:
        case ast.Return(value=ast.Call()):
            return _RETURNS_NOTHING
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call()):
            return _run(_what_follows(way), _plain_values(frame) | {name: None})
    return None


@functools.lru_cache(32)
def _parse(file: str) -> list[ast.stmt]:
    try:
        return ast.parse("".join(linecache.getlines(file))).body
    except (SyntaxError, ValueError, RecursionError):
        return []


def _way_to(frame: FrameType) -> list[_Step]:
    """The statements around the frame's line within its function, outermost first."""

    def holds(node: ast.stmt) -> bool:
        return node.lineno <= (frame.f_lineno or 0) <= (node.end_lineno or node.lineno)

    way: list[_Step] = []
    block: list[ast.stmt] | None = _parse(frame.f_code.co_filename)
    while block and (statement := next(filter(holds, block), None)):
        after = block[block.index(statement) + 1 :]
        blocks = [getattr(statement, part, []) for part in ("body", "orelse", "finalbody")]
        blocks += [clause.body for part in ("handlers", "cases") for clause in getattr(statement, part, [])]
        block = next((inner for inner in blocks if any(map(holds, inner))), None)
        in_function = block and isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef)
        way = [] if in_function else [*way, _Step(statement, after, block)]
    return way


def _handler(statement: ast.AST, inner: list[ast.stmt] | None) -> list[ast.stmt] | None:
    """What runs if `inner` raises an `ImportError` and this statement catches it."""
    if isinstance(statement, ast.Try) and inner is statement.body:
        for clause in statement.handlers:
            if clause.type is None or _names(clause.type) & _CATCHES:
                return clause.body
    if isinstance(statement, ast.With) and inner is statement.body:
        for names in map(_names, statement.items):
            if "suppress" in names and names & _CATCHES:
                return []
    return None


def _names(tree: ast.AST) -> set[str]:
    return {getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(tree)}


def _what_follows(way: Sequence[_Step]) -> list[ast.stmt]:
    """The checks that come straight after. A function that goes on to other work has a way without."""
    following = (statement for step in reversed(way) for statement in step.after)
    return list(
        itertools.takewhile(lambda node: isinstance(node, ast.Raise | ast.If | ast.Return), following)
    )


def _run(block: Sequence[ast.stmt], values: dict[str, object]) -> str | None:
    """How these statements end the function, as far as that is plain. It updates `values`."""
    for statement in block:
        match statement:
            case ast.Raise():
                return _RAISES
            case ast.Return(value=None | ast.Constant(value=None | False)):
                return _RETURNS_NOTHING
            case ast.Return():
                return _GOES_ON
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=value)):
                values[name] = value
            case ast.If(test=test, body=body, orelse=otherwise):
                if (taken := _evaluate(test, values)) is None:
                    if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
                        return _GOES_ON
                elif fate := _run(body if taken else otherwise, values):
                    return fate
    return None


def _plain_values(frame: FrameType) -> dict[str, object]:
    return {
        name: value for name, value in frame.f_locals.items() if type(value) in (str, bool, int, type(None))
    }


def _evaluate(test: ast.expr, values: dict[str, object]) -> bool | None:
    """The value of a test such as `errors == "raise"`, if finding it runs none of the library's code."""
    if not all(isinstance(node, _HARMLESS + _OPERATORS) for node in ast.walk(test)):
        return None
    try:
        return bool(eval(compile(ast.Expression(test), "<test>", "eval"), {"__builtins__": {}}, values))
    except (NameError, TypeError):
        return None
