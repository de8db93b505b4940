"""Finds the `%fabric` lines in a cell. Text in a string or a comment is never one."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from fabric_kernel.errors import UsageError


class Code(NamedTuple):
    source: str
    line: int = 1
    """Where in the cell it begins."""


class Line(NamedTuple):
    text: str
    """What follows `%fabric`."""


class Burst(NamedTuple):
    text: str
    """What follows `%%fabric` on its line."""
    body: str


Piece = Code | Line | Burst

_COMMAND = re.compile(r"(\s*)(%%?)fabric(?=[\s?]|$)(.*)", re.DOTALL)
_AFTER_COLON = re.compile(r":\s*%fabric(\s|$)")
# IPython reads the rest of such a line as it is, with no regard for quotes or brackets.
_ESCAPED = re.compile(r"\s*([%!?,;/]|[\w.,\s()\[\]*]+=\s*(!|%\w))")
_TOKEN = re.compile(r"""\\.|\"\"\"|'''|["'#()\[\]{}]""", re.DOTALL)
_CONTINUES_BLOCK = re.compile(r"\s|(else|elif|except|finally)\b")
_PHYSICAL_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class _Statement(NamedTuple):
    number: int
    text: str
    bare: str
    """Without its strings and comments."""


def saves_variables(piece: Piece) -> bool:
    return isinstance(piece, Line) and piece.text.split()[:1] in (["snapshot"], ["handoff"])


def split_cell(source: str) -> list[Piece]:
    """The cell's pieces in order. A `%fabric` line that is not at the top level raises `UsageError`."""
    if "%fabric" not in source:
        return [Code(source)]
    cell = textwrap.dedent(source.removeprefix("\ufeff").replace("\r\n", "\n"))
    if cell.lstrip().startswith("%%"):
        first, _, body = cell.lstrip().partition("\n")
        match = _COMMAND.fullmatch(first)
        return [Burst(match[3].strip(), body) if match else Code(source)]
    pieces: list[Piece] = []
    code: list[_Statement] = []
    last_command = None
    for statement in _statements(cell):
        match = _COMMAND.fullmatch(statement.text)
        if match is None:
            if _AFTER_COLON.search(statement.bare):
                raise _misplaced(statement)
            if last_command and statement.bare.strip():
                if _CONTINUES_BLOCK.match(statement.text):
                    raise _misplaced(last_command)
                last_command = None
            code.append(statement)
            continue
        if match[2] == "%%":
            raise UsageError(f"Line {statement.number}: %%fabric must be the cell's first line. Move it up.")
        before = next((each.bare.strip() for each in reversed(code) if each.bare.strip()), "")
        if match[1] or before.endswith(":") or before.startswith("@"):
            raise _misplaced(statement)
        pieces += [*_as_code(code), Line(match[3].replace("\\\n", " ").strip())]
        code, last_command = [], statement
    return pieces + _as_code(code) if pieces else [Code(source)]


def split_around(code: Code, pattern: re.Pattern[str]) -> list[Piece]:
    """Make each top-level statement that `pattern` matches a piece of its own."""
    if not pattern.search(code.source) or code.source.lstrip().startswith("%%"):
        return [code]
    runs = itertools.groupby(_statements(code.source), lambda each: pattern.fullmatch(each.text))
    return [piece for _, statements in runs for piece in _as_code(list(statements))]


def _as_code(statements: list[_Statement]) -> list[Piece]:
    if any(statement.bare.strip() for statement in statements):
        return [Code("".join(statement.text for statement in statements), statements[0].number)]
    return []


def _misplaced(statement: _Statement) -> UsageError:
    return UsageError(
        f"Line {statement.number}: %fabric runs only at the top level of a cell, not inside a block or a "
        "function. Move it to a line of its own, with no indent."
    )


def _statements(cell: str) -> Iterator[_Statement]:
    """Logical lines. This reads IPython's syntax and any Python version's, which `tokenize` does not."""
    lines = _PHYSICAL_LINE.findall(cell)
    start, quote, depth, bare, escaped = 0, "", 0, [], False
    for index, line in enumerate(lines):
        if index == start:
            escaped = bool(_ESCAPED.match(line[:300]))
        continued = line.endswith("\\\n")
        if escaped:
            bare.append("!")
        else:
            quote, depth, outside, continued = _scan(line, quote, depth)
            bare.append(outside)
        if index == len(lines) - 1 or not (quote or depth > 0 or continued):
            yield _Statement(start + 1, "".join(lines[start : index + 1]), "".join(bare))
            start, depth, bare = index + 1, 0, []


def _scan(line: str, quote: str, depth: int) -> tuple[str, int, str, bool]:
    """The open quote and depth after a line, its text outside strings, and whether a backslash ends it."""
    outside, at, continued = [], 0, False
    while token := _TOKEN.search(line, at):
        text, start = token[0], at
        at, continued = token.end(), text == "\\\n"
        if quote:
            if text.startswith(quote):
                at, quote = token.start() + len(quote), ""
            continue
        outside.append(line[start : token.start()])
        if text == "#":
            return "", depth, "".join(outside), False
        quote = text if text[0] in "\"'" else ""
        depth += (text in "([{") - (text in ")]}")
        outside.append(text[0])
    if not quote:
        outside.append(line[at:])
    return quote if len(quote) == 3 or continued else "", depth, "".join(outside), continued
