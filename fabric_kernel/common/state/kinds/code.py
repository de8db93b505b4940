"""Code travels as the source that it was compiled from, and is compiled again without being run.

A definition is known by its name, its first line and its place among the like on that line, which,
unlike anything in bytecode, is the same in every Python.
"""

from __future__ import annotations
import __future__

import ast
import functools
import importlib.util
import inspect
import linecache
import marshal
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from fabric_kernel.common.state import cells
from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.recipes import Recipe, Unmovable, builder, reducer
from fabric_kernel.common.state.session import NO_FILE, Session

LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
ELSEWHERE = 1_000_000
# ipykernel names a cell's file by its own process and the cell's hash.
_CELL_FOLDER = re.compile(r".*[/\\]ipykernel_\d+(?=[/\\]\d+\.py$)")


class Origin(NamedTuple):
    text: str
    place: int | None
    """None for code that is the whole text."""


class _Origins(dict[int, tuple[CodeType, Origin | None]]):
    """Where each code object that was ever saved or loaded came from, by its id."""


def portable_filename(filename: str) -> str:
    """A cell's file without the process's id, which would change every digest at each move."""
    return _CELL_FOLDER.sub("/ipykernel_0", filename)


def local_filename(loading: Loading, filename: str) -> str:
    """Breakpoints are set on this kernel's files."""
    folder = os.path.dirname(loading.shell.compile.get_code_name("", "", 0))
    return _CELL_FOLDER.sub(lambda _: folder, filename) if folder else filename


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def global_names(code: CodeType) -> list[str]:
    return list(dict.fromkeys(name for part in (code, *nested_code(code)) for name in part.co_names))


def _shape(code: CodeType, exact: bool) -> Any:
    constants = [
        _shape(item, exact) if isinstance(item, CodeType) else item if type(item) is frozenset else repr(item)
        for item in code.co_consts
    ]
    return code.co_names, code.co_varnames, code.co_freevars, constants, exact and code.co_code


def _first_line(node: Any) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


class _Text:
    """The definitions in one text."""

    def __init__(self, text: str, filename: str, flags: int) -> None:
        self._statements = ast.parse(text, filename).body
        self._filename, self._flags = filename, flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT

    def _named(self, name: str, line: int) -> list[tuple[Any, Any]]:
        kinds = ast.Lambda if name == "<lambda>" else (ast.FunctionDef, ast.AsyncFunctionDef)
        found = [
            (statement, node)
            for statement in self._statements
            if _first_line(statement) <= line <= (statement.end_lineno or line)
            for node in ast.walk(statement)
            if isinstance(node, kinds) and getattr(node, "name", name) == name and _first_line(node) == line
        ]
        return sorted(found, key=lambda pair: pair[1].col_offset)

    def count(self, name: str, line: int) -> int:
        return len(self._named(name, line))

    def compile(self, name: str, line: int, place: int, together: bool = False) -> CodeType | None:
        """IPython compiles statements one by one, and all else compiles them `together`."""
        named = self._named(name, line)
        statement, wanted = named[place]
        inside = set(ast.walk(wanted))
        rivals = [(node, node.end_lineno) for _, node in named if node not in inside]
        for node, _ in rivals:
            node.lineno = node.end_lineno = ELSEWHERE
            node.end_col_offset = max(node.col_offset, node.end_col_offset)
        try:
            tree = ast.Module(self._statements if together else [statement], [])
            module = compile(tree, self._filename, "exec", self._flags, dont_inherit=True)
        finally:
            for node, end in rivals:
                node.lineno, node.end_lineno = line, end
        return next(
            (code for code in nested_code(module) if (code.co_name, code.co_firstlineno) == (name, line)),
            None,
        )


def _match(code: CodeType, text: str, is_its_file: bool) -> Origin | None:
    name, line, flags = code.co_name, code.co_firstlineno, code.co_flags & LAZY_ANNOTATIONS
    if name == "<module>":
        for mode in ("eval", "exec"):
            try:
                if _shape(compile(text, "", mode, flags, dont_inherit=True), True) == _shape(code, True):
                    return Origin(text, None)
            except (SyntaxError, ValueError):
                continue
        return None
    if name.strip("<>") not in text:
        return None
    try:
        source = _Text(text, code.co_filename, flags)
        places = range(source.count(name, line))
        # Whether a name was imported in the same text changes the bytecode, and nothing else.
        exact = not (is_its_file and len(places) == 1)
        for together in (False, True):
            for place in places:
                twin = source.compile(name, line, place, together)
                if twin and _shape(twin, exact) == _shape(code, exact):
                    return Origin(text, place)
    except (SyntaxError, ValueError):
        pass
    return None


def _excerpt(lines: list[str], line: int) -> str:
    """The top-level definition around a line of a long file, on its own lines."""
    starts = [
        number
        for number, text in enumerate(lines)
        if text.startswith(("def ", "class ", "async def ", "@")) and not lines[number - 1].startswith("@")
    ]
    start = max((number for number in starts if number < line), default=0)
    end = min((number for number in starts if number >= line), default=len(lines))
    return "\n" * start + "".join(lines[start:end])


def _candidates(saving: Saving, code: CodeType, names: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    sources, filename = saving.session.sources, code.co_filename
    own = dict.fromkeys(text for name, text in reversed(sources) if name == filename)
    for text in own:
        yield text, len(own) == 1
    if filename.startswith("<frozen "):
        filename = names.get("__file__", filename)
    if not own and (lines := linecache.getlines(filename, names)):
        is_installed = os.path.isfile(filename) and not saving.session.holds(filename)
        if is_installed:
            yield _excerpt(lines, code.co_firstlineno), True
        yield "".join(lines), is_installed
    yield from ((text, False) for name, text in reversed(sources) if name == NO_FILE)
    # What `exec` and `eval` were given is often still around.
    texts = [value for value in saving.variables.values() if type(value) is str and len(value) < 100_000]
    for _, text in reversed(sources):
        if "exec" in text or "eval" in text or "compile" in text or code.co_name.strip("<>") in text:
            texts += cells.strings(text)
    for text in dict.fromkeys(texts):
        yield from (
            (form, False) for form in dict.fromkeys([text, textwrap.dedent(text), inspect.cleandoc(text)])
        )


def _without_secrets(saving: Saving, code: CodeType, text: str) -> str:
    """The rest of a cell travels with a function, and may be what set a secret."""
    if (clean := saving.redact(text)) != text and _match(code, clean, False):
        return clean
    return text


def reduce_code(saving: Saving, code: CodeType, names: dict[str, Any]) -> Recipe:
    origins = saving.session.cache(_Origins)
    if id(code) not in origins:
        matches = (_match(code, *candidate) for candidate in _candidates(saving, code, names))
        origins[id(code)] = code, next(filter(None, matches), None)
    origin = origins[id(code)][1]
    if origin is None:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return Recipe(
            code_of_this_python, importlib.util.MAGIC_NUMBER, version, code.co_name, marshal.dumps(code)
        )
    number = getattr(saving.shell.compile, "_filename_map", {}).get(code.co_filename)
    flags = code.co_flags & LAZY_ANNOTATIONS
    text = _without_secrets(saving, code, origin.text)
    return Recipe(
        code_from_source,
        text,
        portable_filename(code.co_filename),
        number,
        flags,
        code.co_name,
        code.co_firstlineno,
        origin.place,
    )


@reducer("builtins.code")
def _code(saving: Saving, code: CodeType) -> Recipe:
    return reduce_code(saving, code, {})


def _remember(session: Session, text: str, filename: str, number: int | None) -> None:
    """For tracebacks and `inspect`, and for saving the functions that this code goes on to make."""
    if number is not None:
        session.shell.compile._filename_map[filename] = number
    is_shared_name = filename in ("<string>", "<timed exec>", "<timed eval>", NO_FILE)
    if number is not None or not (is_shared_name or os.path.exists(filename)):
        linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    elif is_shared_name and (NO_FILE, text) not in session.sources:
        session.sources.append((NO_FILE, text))


@builder
def code_from_source(
    loading: Loading,
    text: str,
    filename: str,
    number: int | None,
    flags: int,
    name: str,
    line: int,
    place: int | None,
) -> CodeType:
    filename = local_filename(loading, filename)
    key = ("text", text, filename, flags)
    code: CodeType | None
    try:
        if place is None:
            is_expression = [type(node) for node in ast.parse(text).body] == [ast.Expr]
            code = compile(text, filename, "eval" if is_expression else "exec", flags, dont_inherit=True)
        else:
            if key not in loading.memo:
                # Closures share their code.
                loading.memo[key] = functools.cache(_Text(text, filename, flags).compile)
                _remember(loading.session, text, filename, number)
            code = loading.memo[key](name, line, place)
    except SyntaxError as error:
        raise Unmovable(f"the source of {name} is not valid in this Python ({error.msg})") from None
    if code is None:
        raise Unmovable(f"this Python compiles no code for {name}")
    loading.session.cache(_Origins)[id(code)] = code, Origin(text, place)
    return code


@builder
def code_of_this_python(magic: bytes, version: str, name: str, bytecode: bytes) -> CodeType:
    if magic != importlib.util.MAGIC_NUMBER:
        raise Unmovable(f"the source of {name} is unknown, so it can only move to another Python {version}")
    return marshal.loads(bytecode)
