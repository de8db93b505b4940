"""Reads JSON piece by piece. The usual streaming parsers hold each string whole, and here one is a file."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import TextIO

from fabric_kernel.snapshots.shapes import ShapeError, require

_BLOCK = 1 << 20
_MAX_DEPTH = 64
_MAX_SHORT_STRING = 1 << 16
_LONGEST_TOKEN = 400
_SPACE = re.compile(r"[ \t\r\n]*")
_STRING_PART = re.compile(r'(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+')
_SCALAR = re.compile(r"true|false|null|-?\d+(\.\d+)?([eE][-+]?\d+)?")
_NOT_JSON = "it is not valid JSON, or is cut short"


class JsonStream:
    """Each method consumes the next value, and raises `ShapeError` if that is of another kind."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0

    def peek(self) -> str:
        """The first character of what comes next, or "" at the end."""
        while True:
            self._at += len(self._match(_SPACE))
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def members(self) -> Iterator[str]:
        """An object's keys. The caller consumes each one's value."""
        for _ in self._sequence("{", "}"):
            key = self.string()
            self._take(":")
            yield key

    def items(self) -> Iterator[None]:
        return self._sequence("[", "]")

    def string(self) -> str:
        text = ""
        for piece in self.pieces():
            text += piece
            require(len(text) <= _MAX_SHORT_STRING, "a name in it is too long")
        return text

    def pieces(self) -> Iterator[str]:
        """A string of any length."""
        self._take('"')
        held = ""
        while True:
            part = self._match(_STRING_PART)
            self._at += len(part)
            try:
                piece = json.loads(f'"{held}{part}"')
            except ValueError as error:
                raise ShapeError(_NOT_JSON) from error
            if self._text.startswith('"', self._at):
                self._at += 1
                yield piece
                return
            require(len(self._text) - self._at < len(r"\u0000") and self._fill(), _NOT_JSON)
            # The second half of a surrogate pair may be in the next block.
            held = json.dumps(piece[-1])[1:-1] if "\ud800" <= piece[-1:] <= "\udbff" else ""
            yield piece[:-1] if held else piece

    def skip(self, depth: int = 0) -> None:
        require(depth < _MAX_DEPTH, "it is nested too deeply")
        first = self.peek()
        if first == '"':
            for _ in self.pieces():
                pass
        elif first in ("{", "["):
            for _member in self.members() if first == "{" else self.items():
                self.skip(depth + 1)
        else:
            while len(self._text) - self._at < _LONGEST_TOKEN and self._fill():
                pass
            require(token := self._match(_SCALAR), _NOT_JSON)
            self._at += len(token)

    def _sequence(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._at += 1
                yield
        self._take(closing)

    def _take(self, character: str) -> None:
        require(self.peek(), _NOT_JSON)
        require(self.peek() == character, f"it has {self.peek()!r} where {character!r} belongs")
        self._at += 1

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        return match.group() if match else ""

    def _fill(self) -> bool:
        try:
            more = self._file.read(_BLOCK)
        except UnicodeError as error:
            raise ShapeError("it is not text") from error
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
