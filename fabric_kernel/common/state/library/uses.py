"""The calls and assignments in a statement that may configure a library, found without running it."""

from __future__ import annotations

import abc
import ast
import collections
import contextlib
import functools
import importlib.util
import inspect
import re
import sys
import textwrap
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fabric_kernel.common.state.cells import parse
from fabric_kernel.common.state.library.evidence import value_of
from fabric_kernel.common.state.library.paths import Path, Step, dotted, find
from fabric_kernel.common.state.library.survey import names_in

# A call with such a word in its name, whose result is discarded, is there to change the library.
CONFIGURES = frozenset(
    "set register unregister enable disable configure config use seed activate deactivate install patch "  # noqa: SIM905
    "setup init initialize limits autolog apply".split()
)
# These often do, but leaving no trace says nothing.
MAY_CONFIGURE = frozenset(
    "add remove update append insert extend reset clear start end stop define push pop theme style "  # noqa: SIM905
    "options opts extension default defaults global backend".split()
)
# These count even for a method of the notebook's own object.
REACHES_THE_LIBRARY = frozenset(
    {"opts", "options", "register", "configure", "activate", "enable", "seed", "global"}
)
KEEPS_A_HANDLE = REACHES_THE_LIBRARY | {
    "set",
    "add",
    "start",
    "limits",
    "config",
    "backend",
    "use",
    "disable",
}
# These write to a record of work, and not to the library.
ABOUT_DATA = frozenset({"tag", "tags", "title", "label", "description", "password", "key"})
ARITHMETIC = frozenset({"add", "append", "insert", "remove"})
# Their classes are declared again at a load, which fills their registries.
KEEP_REGISTRIES = ("sqlalchemy", "django")
# Their objects keep their settings to themselves.
SELF_CONTAINED = frozenset({"matplotlib", "numpy", "pandas", "polars", "scipy", "sklearn", "torch"})
# `process` carries these settings in ways of its own.
CARRIED_ELSEWHERE = re.compile(
    r"(IPython|ipykernel|ipywidgets|fabric_kernel|numpy|matplotlib_inline|duckdb)\b"
    r"|pandas\b.*(options?\b|accessor$|converters$)"
    r"|matplotlib\.(pyplot|rcParams|style|use|rc|colormaps|cm)\b|sklearn\b.*set_config|polars\.(Config|config|api)\b"
    r"|torch\b.*(seed|seed_all|rng_state|default_dtype|grad_enabled|deterministic_algorithms|matmul_precision"
    r"|printoptions)$"
)
_GIVES_SETTINGS = re.compile(r"get_?\w*(context|config|settings|options|registry)", re.IGNORECASE)
_ONLY_READS = re.compile(r"(get|show|print|list|is|describe)(_|[A-Z]|$)")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MAX_FUNCTIONS = 50


class Use(NamedTuple):
    path: Path
    """What is called or assigned. Empty for a method of an object that no path leads to."""
    name: str
    packages: frozenset[str]
    call: ast.Call | None = None
    """None for an assignment."""
    words: frozenset[str] = frozenset()
    configures: bool = False


@functools.lru_cache(4096)
def words_of(name: str) -> frozenset[str]:
    words = {word.lower() for word in _WORD.findall(name)}
    run_together = re.fullmatch(r"(set(?!up|ting)|add(?!ress))[a-z]+", name)  # As in `addfont`.
    return frozenset(words | {run_together[1]} if run_together else words)


def _split(node: ast.AST) -> tuple[str, list[Step] | None]:
    """The name that an expression starts at, and its steps from there if all can safely be taken again."""
    steps: list[Step] = []
    is_safe = True
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        if isinstance(node, ast.Attribute):
            steps.append(("attribute", node.attr))
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            steps.append(("item", node.slice.value))
        elif isinstance(node, ast.Call) and not (node.args or node.keywords):
            steps.append(("call", ()))
            is_safe &= bool(_GIVES_SETTINGS.fullmatch(_last_name(node.func)))
        else:
            is_safe = False
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else "", steps[::-1] if is_safe else None


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _imported(node: ast.AST) -> Iterator[tuple[str, Path]]:
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        for alias in node.names:
            yield alias.asname or alias.name, (("module", node.module), ("attribute", alias.name))
    elif isinstance(node, ast.Import):
        for alias in node.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or module, (("module", module),)


def _nodes(statements: list[Any]) -> list[ast.AST]:
    """All but the bodies of functions, and the context managers, which undo their changes."""
    found, pending = [], statements[::-1]
    while pending:
        found.append(node := pending.pop())
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            pending += node.decorator_list
        elif not isinstance(node, ast.Lambda | ast.withitem):
            pending += reversed(list(ast.iter_child_nodes(node)))
    return found


def _discarded(node: ast.AST) -> ast.expr | None:
    """The value of a statement that throws it away."""
    match node:
        case ast.Expr(value) | ast.Assign([ast.Name("_")], value):
            return value
    return None


def _as_assignment(node: ast.AST) -> ast.AST:
    """For a call of `setattr`, what it assigns. Any other node stays."""
    match node:
        case ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _]):
            return ast.Attribute(owner, name, ast.Store())
        case ast.Call(ast.Name("setattr"), [owner, name, _]):
            return ast.Subscript(owner, name, ast.Store())
    return node


def _for_effect(statements: list[ast.stmt]) -> Iterator[ast.Call]:
    """The calls whose results are discarded, and the decorators. Loops do work, and are left out."""
    for statement in statements:
        if isinstance(call := _discarded(statement), ast.Call):
            yield call
        elif isinstance(statement, ast.If | ast.Try):
            yield from _for_effect([*statement.body, *statement.orelse])
        for each in getattr(statement, "decorator_list", ()):
            yield each if isinstance(each, ast.Call) else ast.Call(each, [], [])


@functools.lru_cache(1024)
def _body_of(code: types.CodeType) -> list[ast.stmt]:
    try:
        return getattr(ast.parse(textwrap.dedent(inspect.getsource(code))).body[0], "body", [])
    except (OSError, SyntaxError, TypeError):  # It has no source, or is a lambda in the middle of a line.
        return []


@functools.lru_cache(1024)
def _nodes_of_function(code: types.CodeType) -> list[ast.AST]:
    return _nodes(_body_of(code))


class Finder:
    def __init__(self, namespace: dict[str, Any], is_in_workspace: Callable[[str], bool]) -> None:
        self._namespace, self._is_in_workspace = namespace, is_in_workspace
        self.aliases: dict[str, Path] = {}
        """For each variable that was bound to one of a library's own objects, the path to that."""

    def note_aliases(self, statement: ast.stmt) -> None:
        for node in _nodes([statement]) if isinstance(statement, ast.If | ast.Try) else [statement]:
            match node:
                case ast.ImportFrom():
                    self.aliases.update(_imported(node))
                case ast.Assign([ast.Name(name)], ast.Attribute() | ast.Call() as value):
                    root, steps = _split(value)
                    if steps and (start := self._path_of(root, self._namespace, {})):
                        self.aliases[name] = (*start, *steps)

    def in_statement(self, statement: ast.stmt) -> tuple[list[Use], list[Use]]:
        """Its own and those in the user's functions that it calls, then those in functions that it hands on.

        The latter may run at any time, as in a thread, or never.
        """
        uses: dict[bool, list[Use]] = {False: [], True: []}
        pending = collections.deque(
            [([*_nodes([statement]), *self._script(statement)], self._namespace, False)]
        )
        seen: set[types.FunctionType] = set()
        while pending and len(seen) < _MAX_FUNCTIONS:
            nodes, names, is_later = pending.popleft()
            uses[is_later] += self._among(nodes, names)
            for call in (node for node in nodes if isinstance(node, ast.Call)):
                arguments = [*call.args, *(each.value for each in call.keywords)]
                lambdas = [ast.Expr(each.body) for each in arguments if isinstance(each, ast.Lambda)]
                pending += [(_nodes(lambdas), names, True)] if lambdas else []
                for node in (call.func, *arguments, ast.Attribute(call.func, "run")):
                    if (function := self._users_function(node, names)) and function not in seen:
                        seen.add(function)
                        body = _nodes_of_function(function.__code__), function.__globals__
                        if is_later or node is not call.func:
                            pending.append((*body, True))
                        else:
                            pending.appendleft((*body, False))
        now, later = (
            [use for use in each if not CARRIED_ELSEWHERE.match(use.name)] for each in uses.values()
        )
        return now, later

    def libraries_in_use(self) -> set[str]:
        """The packages that the notebook and its own modules have imported, unless `process` covers them."""
        modules = {path[0][1] for path in self.aliases.values()} | _modules_in(self._namespace)
        for names in [names_in(sys.modules.get(each)) for each in modules]:
            if self._is_users_file(names.get("__file__") or ""):
                modules |= _modules_in(names)
        packages = set(map(_top, modules)) - SELF_CONTAINED
        return {each for each in packages if self._is_library(each) and not CARRIED_ELSEWHERE.match(each)}

    def plain_calls(self, statement: ast.stmt) -> list[Use]:
        """Calls of a library for their effect, and its decorators, by names that say nothing of what for."""
        calls = list(_for_effect([statement]))
        found: list[tuple[ast.Call, dict[str, Any], dict[str, Path]]] = [
            (call, self._namespace, {}) for call in calls
        ]
        for call in calls:
            if function := self._users_function(call.func, self._namespace):
                nodes = _nodes_of_function(function.__code__)
                imports = {name: path for node in nodes for name, path in _imported(node)}
                inner = _for_effect(_body_of(function.__code__))
                found += [(each, function.__globals__, imports) for each in inner]
        uses = list(self._registering_bases(statement))
        for call, names, imports in found:
            root, steps = _split(call.func)
            if steps is None or not (start := self._path_of(root, names, imports)):
                continue
            path, packages = (*start, *steps), _packages(start)
            if not (packages & SELF_CONTAINED or CARRIED_ELSEWHERE.match(dotted(path))):
                uses.append(Use(path, dotted(path), packages, call))
        return uses

    def _registering_bases(self, statement: ast.stmt) -> Iterator[Use]:
        """A library's metaclass may register a class by what its body says, which a load does not repeat."""
        for node in statement.bases if isinstance(statement, ast.ClassDef) else ():
            meta = type(value_of(node, self._namespace))
            package = _top(meta.__module__)
            is_plain = issubclass(meta, type) and not issubclass(meta, abc.ABCMeta)
            if is_plain and self._is_library(package) and package not in (*SELF_CONTAINED, *KEEP_REGISTRIES):
                yield Use((), f"{package}'s {meta.__name__}", frozenset({package}), ast.Call(node, [], []))

    def _script(self, statement: ast.stmt) -> list[ast.AST]:
        """What `%run script.py` or `exec` will run."""
        match _discarded(statement):
            case ast.Call(ast.Name("exec"), [code, *_]) if (
                type(text := value_of(code, self._namespace)) is str
            ):
                return _nodes(parse(text).body)
            case ast.Call(ast.Attribute(_, "run_line_magic"), [ast.Constant("run"), ast.Constant(str(line))]):
                file = next((word for word in line.split() if not word.startswith("-")), "").strip("\"'")
                file = file if file.endswith(".py") else f"{file}.py"
                # The magic reports a file that can't be read.
                with contextlib.suppress(OSError, SyntaxError, ValueError), open(file, "rb") as script:
                    return _nodes(parse(importlib.util.decode_source(script.read())).body)
        return []

    def _users_function(self, node: ast.AST, names: dict[str, Any]) -> types.FunctionType | None:
        owner = names.get(getattr(getattr(node, "value", None), "id", ""))
        if isinstance(node, ast.Attribute) and owner is not None:
            holder = owner if issubclass(type(owner), type | types.ModuleType) else type(owner)
            value = vars(holder).get(node.attr)
        else:
            value = names.get(getattr(node, "id", ""))
        value = vars(value).get("__init__") if issubclass(type(value), type) else value
        if type(value) is types.FunctionType and (
            value.__globals__ is self._namespace or self._is_users_file(value.__code__.co_filename)
        ):
            return value
        return None

    def _among(self, nodes: list[ast.AST], names: dict[str, Any]) -> Iterator[Use]:
        imports = {name: path for node in nodes for name, path in _imported(node)}
        discarded = set(map(_discarded, nodes))
        decorators = [each for node in nodes for each in getattr(node, "decorator_list", ())]
        bare = [ast.Call(each, [], []) for each in decorators if not isinstance(each, ast.Call)]
        for node in map(_as_assignment, [*nodes, *bare]):
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                root, steps = _split(node)
                if start := self._path_of(root, names, imports):
                    path = (*start, *steps) if steps else ()
                    yield Use(path, dotted(path or start), _packages(start), configures=not path)
            elif isinstance(node, ast.Call):
                is_discarded = node in discarded or node in decorators or node in bare
                if use := self._call(node, is_discarded, names, imports):
                    yield use

    def _call(
        self, call: ast.Call, is_discarded: bool, names: dict[str, Any], imports: dict[str, Path]
    ) -> Use | None:
        name = _last_name(call.func)
        words = words_of(name)
        if words.isdisjoint(CONFIGURES) and words.isdisjoint(MAY_CONFIGURE):
            return None
        root, steps = _split(call.func)
        start = self._path_of(root, names, imports)
        if start and steps is not None:
            path = (*start, *steps)
            callee = find(path) if path[0][1] in sys.modules else None
            # Such as `jax.numpy.add`, or a class that only describes options.
            if (name in ARITHMETIC and type(find(path[:-1])) is types.ModuleType) or _ONLY_READS.match(name):
                return None
            if isinstance(callee, type) and name[:1].isupper():
                return None
            if not (is_discarded or self._keeps_a_handle(path, words)):
                return None
            packages = _packages(path) | {_top(getattr(callee, "__module__", None))}
            # `set_node_attributes(graph, ...)` and `apply(function, rows)` work on their arguments.
            first = names.get(getattr(call.args[0], "id", "")) if len(call.args) > 1 else None
            has_subject = (hasattr(first, "__dict__") and not isinstance(first, type)) or (
                name == "apply" and call.args
            )
            configures = is_discarded and not words.isdisjoint(CONFIGURES) and not has_subject
            return Use(
                path, dotted(path), frozenset(filter(self._is_library, packages)), call, words, configures
            )
        package = _top(start[0][1] if start else type(names.get(root)).__module__)
        if words & REACHES_THE_LIBRARY and package not in SELF_CONTAINED and self._is_library(package):
            return Use((), f"{package}'s {name}", frozenset({package}), call, words)
        return None

    @staticmethod
    def _keeps_a_handle(path: Path, words: frozenset[str]) -> bool:
        """Whether a call whose result is kept may configure too, as in `run = start_run()`."""
        is_self_contained = _top(path[0][1]) in SELF_CONTAINED
        return not is_self_contained and bool(words & KEEPS_A_HANDLE)

    def _path_of(self, name: str, names: dict[str, Any], imports: dict[str, Path]) -> Path | None:
        """The path to a library's own object that a variable holds."""
        path, value = imports.get(name), names.get(name)
        if path is None and issubclass(type(value), types.ModuleType):
            path = (("module", value.__name__),)  # type: ignore[union-attr]
        elif path is None and value is not None:
            path = self.aliases.get(name)
            if path is None and issubclass(type(value), type | types.FunctionType):
                path = (("module", str(value.__module__)), ("attribute", value.__name__))
            if path and not (
                path[0][1] in sys.modules and self._is_library(path[0][1]) and _leads_to(path, value)
            ):
                return None
        return path if path and self._is_library(path[0][1]) else None

    def _is_library(self, module: str) -> bool:
        top = _top(module)
        file = names_in(sys.modules.get(top)).get("__file__") or ""
        return (
            top not in ("", "None", "__main__")
            and top not in sys.stdlib_module_names
            and not self._is_users_file(file)
        )

    def _is_users_file(self, file: str) -> bool:
        return self._is_in_workspace(file) and "-packages" not in file


def _modules_in(names: dict[str, Any]) -> set[str]:
    modules = (each for each in list(names.values()) if issubclass(type(each), types.ModuleType))
    return {str(names_in(each).get("__name__")) for each in modules}


def _leads_to(path: Path, value: Any) -> bool:
    found = find(path)
    return found is value or (type(value) is types.MethodType and found == value)


def _top(module: Any) -> str:
    return str(module).partition(".")[0]


def _packages(path: Path) -> frozenset[str]:
    return frozenset({_top(path[0][1])})
