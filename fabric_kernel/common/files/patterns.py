"""Patterns in gitignore's syntax."""

from __future__ import annotations

import re
from collections.abc import Iterable

_TOKEN = re.compile(r"\\.|\*+|\[[!^]?\]?(?:\[:[a-z]+:\]|\\.|[^\]\\])*\]|.", re.DOTALL)
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}


class _Pattern:
    def __init__(self, line: str) -> None:
        self.ignores = not line.startswith("!")
        line = line.removeprefix("!")
        self.folders_only = line.endswith("/")
        line = line.removesuffix("/")
        anchored = "/" in line
        parts = line.removeprefix("./").removeprefix("/").split("/")
        if parts[-1] == "**":
            parts[-1:] = ["*", "**"]  # What is inside a folder, but not the folder itself.
        self._parts = [None if part == "**" else _compile(part) for part in parts]
        self._name = None if anchored else self._parts[0]

    def matches(self, names: list[str]) -> bool:
        if self._name:
            return self._name.match(names[-1]) is not None
        reached = {0}
        for part in self._parts:
            if part is None:
                reached = set(range(min(reached), len(names) + 1))
            elif not (reached := {at + 1 for at in reached if at < len(names) and part.match(names[at])}):
                return False
        return len(names) in reached


def _compile(glob: str) -> re.Pattern[str]:
    runs = [""]
    for token in _TOKEN.findall(glob):
        if token[0] == "*":
            runs.append("")
        elif token[0] == "[" and len(token) > 2:
            runs[-1] += _character_class(token[1:-1])
        else:
            runs[-1] += "." if token == "?" else re.escape(token[-1])
    # The first place where a run fits is as good as any, so many stars can't make matching slow.
    middle = "".join(f"(?=(?P<r{at}>.*?{run}))(?P=r{at})" for at, run in enumerate(runs[1:-1]))
    end = f".*{runs[-1]}" if len(runs) > 1 else ""
    try:
        return re.compile(rf"{runs[0]}{middle}{end}\Z", re.DOTALL)
    except re.error:
        return re.compile("(?!)")  # As in git, a broken pattern matches nothing.


def _character_class(body: str) -> str:
    negated = body[0] in "!^"
    members = [
        _CLASSES.get(token[2:-2], "") if len(token) > 2 else token if token == "-" else re.escape(token[-1])
        for token in re.findall(r"\[:[a-z]+:\]|\\.|.", body[negated:])
    ]
    return f"[{'^' * negated}{''.join(members)}]"


class Patterns:
    def __init__(self, lines: Iterable[str]) -> None:
        self._last_first = [_Pattern(line) for line in map(_trim, lines) if line and line[0] != "#"][::-1]

    def ignores(self, path: str, is_folder: bool) -> bool | None:
        """What the last matching line says of this very path, or None if no line matches."""
        names = path.split("/")
        for pattern in self._last_first:
            if (is_folder or not pattern.folders_only) and pattern.matches(names):
                return pattern.ignores
        return None


def _trim(line: str) -> str:
    trimmed = line.strip()
    return trimmed + " " if trimmed.endswith("\\") and line.endswith(" ") else trimmed
