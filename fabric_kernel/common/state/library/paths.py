"""Paths from a module to one value inside a library. They are part of the stored format."""

from __future__ import annotations

import importlib
import logging
from typing import Any

Step = tuple[str, Any]
"""One of `module`, `attribute`, `field` (an attribute without its class's hooks), `item`, `call`, `cell`
(of a function's closure) and `context` (a context variable's value), with its name, key or arguments."""
Path = tuple[Step, ...]

ABSENT = object()


def take_step(owner: Any, step: Step) -> Any:
    kind, key = step
    if kind == "module":
        return importlib.import_module(key)
    if kind == "attribute":
        return getattr(owner, key)
    if kind == "field":
        fields = getattr(owner, "__dict__", ())
        return fields[key] if key in fields else getattr(owner, key)
    if kind == "item":
        return (
            dict.__getitem__(owner, key)
            if isinstance(owner, dict) and dict.__contains__(owner, key)
            else owner[key]
        )
    if kind == "cell":
        return owner.__closure__[owner.__code__.co_freevars.index(key)].cell_contents
    return owner.get() if kind == "context" else owner(*key)


def follow(path: Path) -> Any:
    value = None
    for step in path:
        value = take_step(value, step)
    return value


def find(path: Path) -> Any:
    """What `path` leads to, or `ABSENT`."""
    try:
        return follow(path)
    except Exception:  # Libraries raise errors of their own for an unknown name.
        return ABSENT


def put(owner: Any, step: Step, value: Any) -> None:
    """Assigns the last step of a path. `ABSENT` deletes it."""
    kind, key = step
    if kind == "context":
        if value is not ABSENT:
            owner.set(value)
    elif kind == "item":
        if value is not ABSENT:
            owner[key] = value
        elif key in owner:
            del owner[key]
    elif value is ABSENT:
        if key in getattr(owner, "__dict__", ()):
            delattr(owner, key)
    elif isinstance(owner, logging.Logger) and key == "level":
        owner.setLevel(value)
    elif kind == "attribute":
        setattr(owner, key, value)
    elif isinstance(owner, type):
        type.__setattr__(owner, key, value)
    elif hasattr(type(owner), key) and key not in getattr(owner, "__dict__", ()):
        object.__setattr__(owner, key, value)
    else:
        vars(owner)[key] = value


def dotted(path: Path) -> str:
    """The path's names, without keys and arguments, which may be secret."""
    return ".".join(key for kind, key in path if kind in ("module", "attribute", "field", "cell"))
