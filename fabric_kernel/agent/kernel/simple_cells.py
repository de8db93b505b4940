"""Finds the cells that can do nothing but bind names to numbers and short texts.

The state after such a cell is the state before it plus those bindings, so autosave copies nothing.
"""

from __future__ import annotations

import ast
from typing import Any

from fabric_kernel.common.state.cells import parse

_MAX_CODE = _MAX_TEXT = 500
_SIMPLE_NODES = (
    *(ast.Module, ast.Pass, ast.Expr, ast.Assign, ast.AugAssign, ast.Constant, ast.expr_context),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
    *(ast.JoinedStr, ast.FormattedValue),
)


def names_bound_by(code: str, namespace: dict[str, Any]) -> list[str] | None:
    """Ask before the cell runs. None unless it is simple, and all that it names holds a simple value."""
    if len(code) > _MAX_CODE or not (tree := parse(code)).body:
        return None
    bound = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            if not _is_simple(namespace.get(node.id)):
                return None
            if isinstance(node.ctx, ast.Store):
                bound.append(node.id)
        elif isinstance(node, ast.Call):
            if getattr(node.func, "id", None) != "print":
                return None
        elif not isinstance(node, _SIMPLE_NODES):
            return None
    return bound


def bindings_of(names: list[str], namespace: dict[str, Any]) -> dict[str, Any] | None:
    """Ask after the cell has run. None if a value is not simple."""
    values = {name: namespace[name] for name in names if name in namespace}
    return values if all(map(_is_simple, values.values())) else None


def _is_simple(value: Any) -> bool:
    """Whether JSON carries it exactly."""
    if type(value) is str:
        return len(value) <= _MAX_TEXT and value.isprintable()
    if type(value) is int or type(value) is float:
        return abs(value) < 1e300
    return value is None or type(value) is bool
