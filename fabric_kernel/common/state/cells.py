"""What the text of cells says about the process, read without running it."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator

# Calls whose effects can't be seen in an object afterwards.
HINTS = (
    "setattr(",
    "setlocale(",
    "umask(",
    "cache=shared",
    "mode=ro",
    ".create_function(",
    ".create_aggregate(",
    "duckdb.",
    ".register",
    " temp ",
    " temporary ",
)
_USES_HASHES = re.compile(r"\b(hash|set|frozenset)\(")
_SETS_ENVIRONMENT = re.compile(r"environ\b|putenv\(|_magic\('(set_)?env'")


def parse(text: str) -> ast.Module:
    """The tree of `text`, or an empty one if it is not Python."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def bound_names(text: str) -> Iterator[str]:
    pending: list[ast.AST] = [parse(text)]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        else:
            pending += ast.iter_child_nodes(node)


def strings(text: str) -> Iterator[str]:
    for node in ast.walk(parse(text)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def magic_bodies(text: str) -> list[str]:
    """The code that a transformed cell hands to magics that run it."""
    return list(strings(text)) if any(f"_magic('{name}'" in text for name in ("time", "prun")) else []


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _assigned_environment(text: str) -> Iterator[str]:
    for node in ast.walk(parse(text)):
        match node:
            case ast.Subscript(owner, ast.Constant(str(name)), ast.Store()) if "environ" in str(
                _dotted(owner)
            ):
                yield name
            case ast.Call(ast.Attribute(owner, "update")) if "environ" in str(_dotted(owner)):
                yield from (keyword.arg for keyword in node.keywords if keyword.arg)
                for mapping in node.args:
                    yield from (
                        str(key.value) for key in getattr(mapping, "keys", ()) if type(key) is ast.Constant
                    )
            case ast.Call(
                ast.Attribute(_, "run_line_magic"), [ast.Constant("env" | "set_env"), ast.Constant(str(line))]
            ):
                yield from re.findall(r"^(\w+)[= ]", line)


class Facts:
    """Ordered sets of what cells have said, here and in the kernels that this state came from."""

    def __init__(self) -> None:
        self.imports: dict[str, None] = {}
        self.assigned: dict[str, None] = {}
        self.loggers: dict[str, None] = {}
        self.hints: dict[str, None] = {}
        # The environment variables that a cell's text assigns.
        self.environment: dict[str, None] = {}
        self._aliases: dict[str, str] = {}
        self._sources_read = 0

    def as_lists(self) -> dict[str, list[str]]:
        names = ("imports", "assigned", "loggers", "hints")
        return {name: list(getattr(self, name)) for name in names}

    def add(self, lists: dict[str, list[str]]) -> None:
        for name, items in lists.items():
            getattr(self, name).update(dict.fromkeys(items))

    def catch_up(self, sources: list[tuple[str, str]]) -> None:
        for _, text in sources[self._sources_read :]:
            lowered = text.lower()
            self.hints.update({hint: None for hint in HINTS if hint in lowered})
            if _USES_HASHES.search(text):
                self.hints["hashes"] = None
            if _SETS_ENVIRONMENT.search(text):
                self.environment.update(dict.fromkeys(_assigned_environment(text)))
            if "import" in text or "." in text:
                for node in ast.walk(parse(text)):
                    self._read(node)
            self._sources_read += 1

    def _read(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import):
            self.imports.update({alias.name: None for alias in node.names})
            self._aliases.update({alias.asname: alias.name for alias in node.names if alias.asname})
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            self.imports[node.module] = None
            self.imports.update({f"{node.module}.{alias.name}": None for alias in node.names})
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if path := _dotted(node):
                self.assigned[path] = None
                # The alias may be a function's own, or be deleted later.
                root, _, rest = path.partition(".")
                if root in self._aliases:
                    self.assigned[f"{self._aliases[root]}.{rest}"] = None
        elif isinstance(node, ast.Call) and node.args:
            called = (_dotted(node.func) or "").rpartition(".")[2]
            first = node.args[0]
            if isinstance(first, ast.Constant) and isinstance(first.value, str):
                if called in ("import_module", "__import__"):
                    self.imports[first.value] = None
                elif called == "getLogger":
                    self.loggers[first.value] = None
            elif called == "setattr" and len(node.args) == 3 and isinstance(node.args[1], ast.Constant):
                self.assigned[f"{_dotted(first)}.{node.args[1].value!s}"] = None
