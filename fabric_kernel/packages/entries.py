"""A distribution as a manifest, a catalog or a sandbox describes it. None of those is trusted."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from fabric_kernel.common.packages.distribution import canonical
from fabric_kernel.packages.platforms import nonsense

MAX_ENTRIES = 10_000

_NAME = r"[A-Za-z0-9][\w.-]{0,199}"
_TEXT_SHAPES = {
    "name": _NAME,
    "version": r"[\w.!+-]{0,100}",
    "meant": r"[\w.!+-]{0,100}",
    "digest": r"\w{0,64}",
    "uncopied": r"[ -~]{0,200}",
    "entry_points": r"[\s\S]{0,100000}",
}
_LIST_SHAPES = {
    "marks": r"\w{1,16}",
    "needs": _NAME,
    "modules": r"[\w.]{1,200}",
    "commands": r"\w[\w.+-]{0,99}",
    "requires": r".{1,1000}",
    "chunks": r"\w{1,200}",
}
_FLAGS = ("private", "editable", "installed", "dependency")


@dataclass(frozen=True)
class Entry:
    """docs/formats.md says what each field means."""

    name: str
    version: str = ""
    meant: str = ""
    digest: str = ""
    uncopied: str = ""
    entry_points: str = ""
    marks: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    chunks: tuple[str, ...] = ()
    private: bool = False
    editable: bool = False
    installed: bool = False
    dependency: bool = False

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    def to_json(self, without: Collection[str] = ()) -> dict[str, Any]:
        given = {key: value for key, value in vars(self).items() if value and key not in without}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}

    def is_met_by(self, present: Entry | None) -> bool:
        """Whether a sandbox that has `present` under this name needs nothing."""
        if present is None:
            return False
        if self.private and (present.editable or self.digest):
            # A frozen copy must never hide the code that the user is editing.
            return present.editable or present.digest == self.digest
        ours, theirs = ({public(each.version), public(each.meant)} for each in (self, present))
        versions = ours & theirs - {""}
        return (bool(versions) or not self.version) and (not self.private or self.is_same_project(present))

    def is_same_project(self, other: Entry) -> bool:
        """Whether `other`, which has the same name, is a release of this and not a namesake."""
        if (self.marks or other.marks) and set(self.marks).isdisjoint(other.marks):
            return False
        if not self.digest or not self.version:
            return True
        # A package with a digest may be private and can be copied, so shared marks are not enough.
        if self.version == other.version:
            return self.digest == other.digest
        return self.version.partition(".")[0] == other.version.partition(".")[0]


def public(version: str) -> str:
    """Without the label of a build, such as `+cpu` or `+cu126`."""
    return version.partition("+")[0]


def parse_entries(items: Any) -> dict[str, Entry]:
    """By name. A value of the wrong shape is dropped, and so is an entry without a proper name."""
    if not isinstance(items, list) or len(items) > MAX_ENTRIES:
        raise nonsense()
    entries = {}
    for item in items:
        if isinstance(item, dict) and _has_shape(item.get("name"), _NAME):
            values: dict[str, Any] = {flag: bool(item.get(flag)) for flag in _FLAGS}
            values |= {
                key: item[key] for key, shape in _TEXT_SHAPES.items() if _has_shape(item.get(key), shape)
            }
            for key, shape in _LIST_SHAPES.items():
                if isinstance(listed := item.get(key), list):
                    values[key] = tuple(value for value in listed[:MAX_ENTRIES] if _has_shape(value, shape))
            name = values["name"] = canonical(values["name"])
            entries[name] = Entry(**values)
    return entries


def _has_shape(value: Any, shape: str) -> bool:
    return isinstance(value, str) and re.fullmatch(shape, value, re.ASCII) is not None
