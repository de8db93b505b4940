"""The top-level statements that have run, with the names that each bound, changed and read.

`%fabric rebuild` finds in them how a lost variable was made, and whether its inputs are still the same.
"""

from __future__ import annotations

import ast
import re
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from fabric_kernel.common.state.fingerprints import Fingerprint, fingerprint, globals_read_by, may_not_move

MAX_STATEMENTS = 3000
MAX_TEXT = 20_000
# Methods that go on building an object, as `set_weight` does and `add_scalar` doesn't.
_BUILDS = re.compile(r"set(_\w+|default)?|append|extend|insert|update|add|construct")
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Statement(NamedTuple):
    """Its fields are part of the stored format."""

    cell: int | None
    text: str
    """Empty if it can't be run again on its own, as a loop can't."""
    binds: tuple[str, ...]
    stores_into: tuple[str, ...]
    """The variables whose items or attributes it assigns."""
    calls: tuple[tuple[str, str], ...]
    """The variable and the method of each call whose result it discards."""
    reads: tuple[str, ...]
    inputs: dict[str, Fingerprint]
    """What it read, noted only if it made something that may not move."""

    def builds(self, name: str) -> bool:
        return name in self.stores_into or any(
            owner == name and _BUILDS.fullmatch(method) for owner, method in self.calls
        )


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def text_of(node: Any, lines: list[str]) -> str:
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    own = [line.encode(errors="surrogatepass") for line in lines[first - 1 : node.end_lineno]] or [b""]
    own[-1] = own[-1][: node.end_col_offset]
    own[0] = own[0][node.col_offset :]
    return b"\n".join(own).decode(errors="replace")


class Running:
    """A statement that is about to run. It reads its syntax tree once, leaving out functions' bodies."""

    def __init__(self, node: ast.stmt, lines: list[str], namespace: dict[str, Any]) -> None:
        self.node, self._lines, self._namespace = node, lines, namespace
        self._stores: set[str] = set()
        self._loads: set[str] = set()
        self._locals: set[str] = set()
        self._stores_into: set[str] = set()
        self._calls: set[tuple[str, str]] = set()
        self._has_loop = self.may_reach_a_library = False
        self._read(node)
        self._ids = {name: id(namespace.get(name, self)) for name in self._stores}
        self._reads = (self._loads - self._locals) & namespace.keys()

    def _read(self, statement: ast.stmt) -> None:
        pending: list[ast.AST] = [statement]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.Name):
                (self._loads if isinstance(node.ctx, ast.Load) else self._stores).add(node.id)
            elif not isinstance(node, ast.Constant):
                self._note(node)
                body = node.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else ()
                pending += [child for child in ast.iter_child_nodes(node) if child not in body]

    def _note(self, node: ast.AST) -> None:
        if isinstance(node, ast.Call | ast.Import | ast.ImportFrom | ast.Attribute):
            self.may_reach_a_library = True
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            self._stores_into.add(_root(node))
            self.may_reach_a_library = True
        elif isinstance(node, ast.AugAssign):
            self._stores_into.add(_root(node.target))
            self._loads.add(_root(node.target))
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if isinstance(call.func, ast.Attribute) and _root(call.func):
                self._calls.add((_root(call.func), call.func.attr))
        elif isinstance(node, _DEFINITIONS):
            self._stores.add(node.name)
            self.may_reach_a_library |= bool(node.decorator_list)
        elif isinstance(node, ast.alias):
            self._stores.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.comprehension):
            self._locals.update(part.id for part in ast.walk(node.target) if isinstance(part, ast.Name))
        elif isinstance(node, ast.Lambda):
            self._locals.update(argument.arg for argument in node.args.args)
        self._has_loop |= isinstance(node, _LOOPS)

    def finish(self, workspace: str) -> Statement | None:
        """None if it did nothing to any variable."""
        namespace = self._namespace
        binds = sorted(name for name, was in self._ids.items() if id(namespace.get(name, self)) != was)
        stores_into = sorted(self._stores_into - {"", *binds})
        if not (binds or stores_into or self._calls):
            return None
        reads, inputs = self._reads, {}
        if any(may_not_move(namespace.get(name)) for name in (*binds, *stores_into)):
            reads = reads | globals_read_by(reads, namespace)
            others = sorted(reads.difference(binds, stores_into) & namespace.keys())
            inputs = {name: fingerprint(namespace[name], workspace) for name in others}
        text = "" if self._has_loop else text_of(self.node, self._lines)
        text = text if len(text) <= MAX_TEXT else ""
        calls = tuple(sorted(self._calls))
        return Statement(None, text, tuple(binds), tuple(stores_into), calls, tuple(sorted(reads)), inputs)


class Log(deque[Statement]):
    def __init__(self, statements: Iterable[Statement] = ()) -> None:
        super().__init__(statements, MAX_STATEMENTS)

    def making(self, name: str, end: int | None = None) -> list[int]:
        """The numbers of the last statement before `end` that bound `name`, and of those that built on it."""
        numbers: list[int] = []
        for number, statement in reversed(list(enumerate(self))[:end]):
            if name in statement.binds:
                return [number, *reversed(numbers)]
            if statement.builds(name):
                numbers.append(number)
        return []

    def assigned_after(self, name: str, number: int) -> Statement | None:
        """The first later statement that bound `name`, or assigned to a part of it."""
        later = list(self)[number + 1 :]
        return next((each for each in later if name in each.binds or name in each.stores_into), None)
