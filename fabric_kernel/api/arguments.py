"""What each argument of a sandbox's methods may be. A wrong one is named before anything is done."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from numbers import Real
from typing import Any

from fabric_kernel.api.results import Snapshot
from fabric_kernel.errors import UsageError

Test = Callable[[Any], bool]


def _is(*kinds: type) -> Test:
    return lambda value: isinstance(value, kinds)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and isinstance(os.fspath(value), str)


def _are_paths(value: Any) -> bool:
    return all(map(_is_path, as_list(value)))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_plain_function(value: Any) -> bool:
    return callable(value) and not inspect.iscoroutinefunction(value)


_PATH = _is_path, "text or a Path"
_CONTENT = _is(str, bytes, bytearray, memoryview), "bytes or text"
_RULES: dict[str, tuple[Test, str]] = {
    **dict.fromkeys(("code", "name"), (_is(str), "text")),
    **dict.fromkeys(("path", "source", "destination", "cwd", "workspace"), _PATH),
    **dict.fromkeys(("data", "stdin"), _CONTENT),
    # Text is refused, or trust="no" would mean yes.
    **dict.fromkeys(("keep", "force", "strict", "trust"), (_is(int, type(None)), "True or False")),
    **dict.fromkeys(("on_stdout", "on_stderr", "on_result"), (is_plain_function, "a plain function")),
    "target": (_is(str), 'text, like "local"'),
    "language": (_is(str), 'text, like "bash"'),
    "id": (_is(str), "a sandbox's .id, or its name"),
    "snapshot": (_is(Snapshot, str), "a snapshot, its id or its name"),
    "command": (_are_paths, "a line of shell, or a list of text"),
    "files": (_are_paths, '"all", "none" or a list of paths'),
    "env": (_is(Mapping), 'a dict, like {"NAME": "value"}'),
    "timeout": (lambda value: _is_number(value) and value > 0, "seconds above zero, or None for no limit"),
    **dict.fromkeys(
        ("port", "local_port"),
        (lambda value: type(value) is int and 0 < value < 1 << 16, "a number from 1 to 65535"),
    ),
    "duration": (
        lambda value: _is_number(value) or isinstance(value, str | timedelta),
        'seconds, or like "8h"',
    ),
}


def check(**required: object) -> None:
    """Raises `UsageError` with the name of the first argument that is not what its name calls for."""
    for name, value in required.items():
        fits, wanted = _RULES[name]
        if not fits(value):
            raise UsageError(f"`{name}` can't be {_described(value)}. Pass {wanted}.")
        for text in map(os.fspath, filter(_is_path, as_list(value))):
            _check_text(name, text, is_for_system=fits in (_is_path, _are_paths))


def _check_text(name: str, text: str, *, is_for_system: bool) -> None:
    """A path or a command may hold the stand-ins that Python uses for bytes that are not UTF-8."""
    if is_for_system and "\0" in text:
        raise UsageError(f"`{name}` holds a NUL character. Remove it.")
    try:
        if not text.isascii():
            text.encode(errors="surrogateescape" if is_for_system else "strict")
    except UnicodeEncodeError as error:
        raise UsageError(f"`{name}` holds a lone surrogate at index {error.start}. Remove it.") from None


def check_given(**optional: object) -> None:
    check(**{name: value for name, value in optional.items() if value is not None})


def check_made_by_create(value: object, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise UsageError(f'{name}(...) starts no sandbox. Use {name}.create("local") or {name}.resume(id).')


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _described(value: object) -> str:
    """Text is never shown, as it may be a secret."""
    if value is None or isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 10**9):
        return repr(value)
    if inspect.iscoroutinefunction(value):
        return "an async function"
    items = value if isinstance(value, list | tuple) else ()
    odd = "".join([f" that holds {type(item).__name__}" for item in items if not _is_path(item)][:1])
    return f"of type {type(value).__name__}{odd}"
