"""Tells a setting from a cache, in what a call with no telling name has changed in a library."""

from __future__ import annotations

import ast
import contextvars
import gc
import types
from collections.abc import Iterator
from typing import Any

from fabric_kernel.common.state.library import paths
from fabric_kernel.common.state.library.paths import ABSENT
from fabric_kernel.common.state.library.survey import Change
from fabric_kernel.common.state.recipes import ATOMS

MAX_SWITCHED = 5
MAX_SEARCHED = 2000
MAX_DEPTH = 4
DEFINITIONS = (types.FunctionType, type)


def shows_a_setting(changes: list[Change], calls: list[ast.Call], namespace: dict[str, Any]) -> bool:
    """The library kept an argument or a definition of the notebook's, or only replaced a few values."""
    are_switches = 0 < len(changes) <= MAX_SWITCHED and all(map(_is_a_switch, changes))
    return are_switches or keeps_an_argument(changes, calls, namespace)


def keeps_an_argument(changes: list[Change], calls: list[ast.Call], namespace: dict[str, Any]) -> bool:
    nodes = [node for call in calls for node in (*call.args, *(each.value for each in call.keywords))]
    arguments = list(filter(_is_distinctive, (value_of(node, namespace) for node in nodes)))
    arguments += [part for each in arguments if type(each) in (list, tuple, dict) for part in _within([each])]
    identities = {id(each) for each in filter(_is_distinctive, arguments)}
    constants = {each for each in arguments if type(each) in (int, float, str) and _is_distinctive(each)}
    return any(
        id(part) in identities
        or (type(part) in (int, float, str) and part in constants)
        or is_notebooks_definition(part)
        for part in _within([part for change in changes for part in _new_parts(change)])
    )


def is_notebooks_definition(value: Any) -> bool:
    return issubclass(type(value), DEFINITIONS) and getattr(value, "__module__", None) == "__main__"


def value_of(node: ast.expr, namespace: dict[str, Any]) -> Any:
    """What a literal, a variable, or a constant of a module or a class is. Else `ABSENT`."""
    if isinstance(node, ast.Name):
        return namespace.get(node.id, ABSENT)
    if isinstance(node, ast.Attribute):
        owner = value_of(node.value, namespace)
        return (
            getattr(owner, node.attr, ABSENT) if issubclass(type(owner), type | types.ModuleType) else ABSENT
        )
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return ABSENT


def _is_a_switch(change: Change) -> bool:
    """A cache gains entries, fills a None with an object, or counts."""
    if change.how != "value":
        return False
    old, new = change.old, paths.find(change.path)
    if old is ABSENT:
        return change.path[-1][0] == "context" and type(new) in ATOMS
    if type(old) is type(new) in (int, float):
        return False  # As an argument, a number is found anyway.
    return new is not ABSENT and (old is not None or type(new) in (bool, str))


def _is_distinctive(argument: Any) -> bool:
    """Whether finding it in a library would be more than chance."""
    return argument is not ABSENT and not (
        argument is None or (type(argument) in (int, bool) and argument in (0, 1))
    )


def _new_parts(change: Change) -> list[Any]:
    if change.how == "members":
        earlier = set(map(id, change.old))
        return [member for member in change.owner if id(member) not in earlier]
    kind, key = change.path[-1]
    return [paths.find(change.path), *([key] if kind == "item" else [])]


def _within(layer: list[Any]) -> Iterator[Any]:
    """These, and what they hold a few steps down."""
    for _ in range(MAX_DEPTH):
        yield from (layer := layer[:MAX_SEARCHED])
        holders = [each for each in layer if not issubclass(type(each), (*DEFINITIONS, types.ModuleType))]
        layer = gc.get_referents(*holders)
        layer += [each.get(None) for each in holders if type(each) is contextvars.ContextVar]
        layer += [key for each in holders if type(each) is dict for key in each]
