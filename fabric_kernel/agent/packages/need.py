"""Tells an import that a cell depends on from a library's look for something optional.

The difference is what would become of the `ImportError`: it reaches the cell, or a library swallows it.
That is read from the source of each function between the import and the cell.
"""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterator, Sequence
from types import FrameType

_CATCHES = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_HARMLESS = (ast.Name, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Tuple, ast.List)
_OPERATORS = (ast.cmpop, ast.boolop, ast.unaryop, ast.expr_context)
# IPython shows what this swallows, in place of the chart or table that the cell asked for.
_SHOWS_THE_ERROR = "catch_format_error"


def importer_of(frame: FrameType | None, name: str) -> tuple[FrameType | None, str]:
    """The frame that imports, and the whole dotted name that it is after. No frame if it only looks."""
    imports = False
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "importlib",
        "_frozen_importlib",
    ):
        if frame.f_code.co_name == "find_spec":
            return None, name
        if frame.f_code.co_name == "_find_and_load_unlocked":
            imports = True
            if (whole := frame.f_locals["name"]).startswith(f"{name}."):
                name = whole
        frame = frame.f_back
    return frame if imports else None, name


def is_needed(frame: FrameType | None) -> bool:
    """A cell's own `try` does not count: that import worked where the notebook started."""
    while frame:
        if frame.f_globals.get("__name__") == "__main__":
            return frame.f_back is not None  # The kernel's launcher has that name too.
        if frame.f_code.co_name == _SHOWS_THE_ERROR:
            return True
        if _swallows(frame):
            return False
        frame = frame.f_back
    return False


def _swallows(frame: FrameType) -> bool:
    tree = _parse(frame.f_code.co_filename)
    way = list(_way_to(tree, frame.f_lineno or 0)) if tree else []
    for depth, (statement, _, inner) in reversed(list(enumerate(way))):
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef) and inner is not None:
            break
        handler = _handler(statement, inner)
        if handler is not None and not _raises([*handler, *_what_follows(way[: depth + 1])], frame):
            return True
    return False


@functools.lru_cache(32)
def _parse(file: str) -> ast.Module | None:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return None


_Step = tuple[ast.AST, list[ast.stmt], list[ast.stmt] | None]


def _way_to(tree: ast.Module, line: int) -> Iterator[_Step]:
    """Outermost first: each statement around the line, those after it, and its block that holds the line."""

    def holds(node: ast.stmt) -> bool:
        return node.lineno <= line <= (node.end_lineno or node.lineno)

    block: list[ast.stmt] | None = tree.body
    while block and (statement := next(filter(holds, block), None)):
        after = block[block.index(statement) + 1 :]
        blocks = [getattr(statement, part, []) for part in ("body", "orelse", "finalbody")]
        blocks += [clause.body for part in ("handlers", "cases") for clause in getattr(statement, part, [])]
        block = next((inner for inner in blocks if any(map(holds, inner))), None)
        yield statement, after, block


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
    """A function that tries each of several libraries, then raises, needs one of them."""
    following: list[ast.stmt] = []
    for statement, after, _ in reversed(way):
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            break
        following += after
    # A function that goes on to other work, and may return from that, has a way without the library.
    return following[:1] if following and isinstance(following[0], ast.Raise) else []


def _raises(block: Sequence[ast.stmt], frame: FrameType) -> bool:
    for statement in block:
        if isinstance(statement, ast.Raise):
            return True
        if isinstance(statement, ast.Return):
            return False
        if isinstance(statement, ast.If) and (taken := _evaluate(statement.test, frame)) is not None:
            branch = statement.body if taken else statement.orelse
            if any(isinstance(inner, ast.Raise | ast.Return | ast.If) for inner in branch):
                return _raises([*branch, *block[block.index(statement) + 1 :]], frame)
    return False


def _evaluate(test: ast.expr, frame: FrameType) -> bool | None:
    """The value of a test such as `errors == "raise"`, if finding it runs none of the library's code."""
    if not all(isinstance(node, _HARMLESS + _OPERATORS) for node in ast.walk(test)):
        return None
    plain = {
        name: value for name, value in frame.f_locals.items() if type(value) in (str, bool, int, type(None))
    }
    try:
        return bool(eval(compile(ast.Expression(test), "<test>", "eval"), {"__builtins__": {}}, plain))
    except (NameError, TypeError):
        return None
