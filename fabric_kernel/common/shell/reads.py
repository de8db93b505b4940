"""Which of the notebook's variables a cell needs, found without running it."""

from __future__ import annotations

import ast
import dis
import gc
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.shell.context import Context
from fabric_kernel.common.state.namespace import variables_of
from fabric_kernel.common.state.session import session_of

_READS = frozenset({"LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_NAME", "DELETE_GLOBAL"})
_SHELL_CALLS = frozenset({"run_line_magic", "run_cell_magic", "system", "getoutput"})
_MAGICS_THAT_RUN_CODE = frozenset({"time", "timeit", "capture", "prun", "debug"})
_NAME = re.compile(r"[^\W\d]\w*")
_EXPANDED = re.compile(r"\{[^{}]*\}|\$\w+")
_MAX_OBJECTS = 200_000


@shell_requests.names_read.handler
def names_read(context: Context, code: str, also: list[str]) -> list[str]:
    namespace, variables = context.shell.user_ns, variables_of(session_of(context.shell))
    waiting, found = [*_Cell(context.shell).read(code, set()), *also], set()
    seen: dict[int, Any] = {}
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += _names_used_by(variables.get(name), namespace, seen)
    return sorted(found)


@shell_requests.existing.handler
def existing(context: Context, names: list[str]) -> list[str]:
    variables = variables_of(session_of(context.shell))
    return [name for name in names if name in variables]


@shell_requests.needed.handler
def needed(context: Context, code: str, also: list[str]) -> list[str]:
    return existing(context, names=names_read(context, code=code, also=also))


@shell_requests.forget.handler
def forget(context: Context, names: list[str]) -> None:
    for name in names:
        context.shell.user_ns.pop(name, None)


class _Cell:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._found: set[str] = set()

    def read(self, code: str, bound: set[str]) -> set[str]:
        try:
            self._block(ast.parse(self._shell.transform_cell(code)).body, bound)
        except (SyntaxError, ValueError, RecursionError):
            # The other side's Python may be newer, or this is a magic with options.
            self._found |= set(_NAME.findall(code)) - bound
        return self._found

    def _block(self, statements: list[ast.stmt], bound: set[str]) -> set[str]:
        """Adds to `bound` the names that are surely assigned by the end, and returns it."""
        for node in statements:
            if isinstance(node, ast.If | ast.While):
                self._simple(ast.Expr(node.test), bound)
                bound |= self._block(node.body, set(bound)) & self._block(node.orelse, set(bound))
            elif isinstance(node, ast.For | ast.AsyncFor):
                inner = set(bound)
                self._simple(ast.Assign([node.target], node.iter), inner)
                self._block(node.body, inner)
                self._block(node.orelse, set(bound))
            elif isinstance(node, ast.With | ast.AsyncWith):
                for item in node.items:
                    target, value = item.optional_vars, item.context_expr
                    self._simple(ast.Assign([target], value) if target else ast.Expr(value), bound)
                self._block(node.body, bound)
            elif isinstance(node, ast.Try):
                ends = [self._block(node.body + node.orelse, set(bound))]
                for handler in node.handlers:
                    self._simple(ast.Expr(handler.type or ast.Constant(None)), bound)
                    ends.append(self._block(handler.body, bound | {handler.name or ""}))
                bound |= set.intersection(*ends)
                self._block(node.finalbody, bound)
            elif not isinstance(node, ast.Break | ast.Continue):
                self._simple(node, bound)
        return bound

    def _simple(self, node: ast.stmt, bound: set[str]) -> None:
        module = ast.fix_missing_locations(ast.Module([node], []))
        code = compile(module, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            bound.add(node.name)
        self._found |= set(_names_in(code)) - bound
        for call in ast.walk(node):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", "") in _SHELL_CALLS:
                self._magic([str(each.value) for each in call.args if isinstance(each, ast.Constant)], bound)
        if not hasattr(node, "cases") and not hasattr(node, "handlers"):
            bound |= {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_NAME"}

    def _magic(self, texts: list[str], bound: set[str]) -> None:
        if texts and texts[0] in _MAGICS_THAT_RUN_CODE:
            for text in texts[1:]:
                self.read(text, bound)
        else:
            self._found |= set(_NAME.findall(" ".join(_EXPANDED.findall(" ".join(texts))))) - bound


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in _READS)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _names_used_by(root: Any, namespace: dict[str, Any], seen: dict[int, Any]) -> Iterator[str]:
    """The globals of the notebook's functions that `root` leads to. No code of any object runs."""
    waiting, limit = deque([root]), len(seen) + _MAX_OBJECTS
    while waiting and len(seen) < limit:
        value = waiting.popleft()
        if id(value) in seen or value is namespace:
            continue
        seen[id(value)] = value
        if type(value) is types.FunctionType and value.__globals__ is namespace:
            yield from _names_in(value.__code__)
        waiting += _parts_of(value)


def _parts_of(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__]
    if issubclass(kind, types.ModuleType | types.FrameType):
        return []
    if issubclass(kind, type):
        home = sys.modules.get(getattr(value, "__module__", ""))
        if home is not sys.modules["__main__"] and getattr(home, value.__name__, None) is value:
            return []
    return [kind, *filter(gc.is_tracked, gc.get_referents(value))][:_MAX_OBJECTS]
