"""Libraries as they were after their import, to find the settings that no watched statement made."""

from __future__ import annotations

import enum
import re
import sys
from collections.abc import Iterable
from typing import Any

from fabric_kernel.common.state.library import paths
from fabric_kernel.common.state.library.evidence import DEFINITIONS, is_notebooks_definition
from fabric_kernel.common.state.library.paths import ABSENT
from fabric_kernel.common.state.library.survey import Change, Survey
from fabric_kernel.common.state.recipes import ATOMS

# A library's note that it has done something, as in `_plugins_registered`.
_DONE = re.compile(r"(?<!abl)ed$|(^|_)(init|done|setup|set|shown|run|has|was|did)(_|$)", re.IGNORECASE)


class Baselines:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._surveys: dict[str, Survey] = {}

    def cover(self, packages: Iterable[str]) -> None:
        """Adds the packages that are new, and the new modules of the others."""
        for survey in self._surveys.values():
            survey.add_new_modules()
        for package in packages:
            if package not in self._surveys and package in sys.modules:
                self._surveys[package] = Survey([package], self._shell, lasting=True)

    def changes(self, packages: Iterable[str] | None = None) -> list[Change]:
        chosen = self._surveys.keys() & (self._surveys if packages is None else packages)
        return [change for package in sorted(chosen) for change in self._surveys[package].changes()]

    def renew(self, packages: Iterable[str]) -> None:
        """What has changed in these so far is accounted for."""
        for package in self._surveys.keys() & packages:
            self._surveys[package].renew()


class Said:
    """What the notebook's code and variables mention, which tells its settings from a library's own notes."""

    def __init__(self, texts: Iterable[str], namespace: dict[str, Any]) -> None:
        self._text = "\n".join(texts)
        self._variables = [each for each in list(namespace.values()) if type(each) in (int, float, str)]

    def settings_among(self, changes: list[Change]) -> list[Change]:
        """Those that it asked for, and the values beside them, which a library may have derived from them."""
        asked = [change for change in changes if change.how == "value" and self._asked_for(change)]
        chosen, holders = set(map(id, asked)), {change.path[:-1] for change in asked}
        return [
            change
            for change in changes
            if id(change) in chosen or (change.path[:-1] in holders and _may_be_derived(change))
        ]

    def _asked_for(self, change: Change) -> bool:
        kind, key = change.path[-1]
        new = paths.find(change.path)
        if is_notebooks_definition(new):
            return type(key) is str
        is_added = change.old is ABSENT and not callable(new)
        if not (_is_a_choice(new) and (_is_a_choice(change.old) or is_added)):
            return False
        name = key if kind != "context" else change.owner.name
        is_named = type(name) is str and self._has_name(name)
        if change.old is ABSENT and kind == "item":  # A cache's keys are the notebook's words too.
            return is_named and (type(new) is bool or self._has_value(new))
        return is_named or self._has_value(new)

    def _has_name(self, name: str) -> bool:
        """As a call with arguments, a keyword or a key."""
        word = re.escape(name.strip("_"))
        return bool(re.search(rf"(?i)(?<![a-z]){word}(\([^)]|=[^=]|['\"][],:])", self._text))

    def _has_value(self, value: Any) -> bool:
        if isinstance(value, enum.Enum):
            return f".{value.name}" in self._text
        if type(value) not in (int, float, str) or value in (0, 1, "") or sys.getsizeof(value) > 500:
            return False
        written = re.escape(str(value))
        pattern = rf"['\"]{written}['\"]" if type(value) is str else rf"(?<![\w.]){written}(?![\w.])"
        return value in self._variables or bool(re.search(pattern, self._text))


def is_a_switch(change: Change) -> bool:
    """One choice in the place of another. Numbers are left out, since most that change are counters."""
    old, new = change.old, paths.find(change.path)
    is_like = change.how == "value" and type(old) is type(new) and type(old) not in (int, float)
    return is_like and _may_be_derived(change) and old != new


def _may_be_derived(change: Change) -> bool:
    new = paths.find(change.path)
    if change.how == "members":
        return len(new) == len(change.old) and all(map(_is_a_choice, new))
    is_a_note = new is True and _DONE.search(str(change.path[-1][1]))
    return _is_a_choice(change.old) and _is_a_choice(new) and not is_a_note


def _is_a_choice(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, DEFINITIONS):
        return "<locals>" not in value.__qualname__
    return (type(kind) is type and kind in ATOMS) or issubclass(kind, enum.Enum)
