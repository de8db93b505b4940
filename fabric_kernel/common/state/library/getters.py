"""Ways to read back what a call has set, which compiled code may hold."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from typing import Any

from fabric_kernel.common.state.library import paths
from fabric_kernel.common.state.library.paths import Path
from fabric_kernel.common.state.library.uses import ABOUT_DATA, Use

_SETTER = re.compile(r"(\w*?)set(_?)(\w+)")


def getters_of(use: Use) -> list[tuple[Path, tuple[Any, ...]]]:
    """Paths that may read back what a call sets, each with the arguments that go before the value."""
    if getter := plain_getter(use):
        return [(getter, ())]
    match use.call:
        case ast.Call(_, [ast.Constant(str(key)), _], []) if use.path and use.words & {"set", "update"}:
            owner, name = use.path[:-1], use.path[-1][1]
            if use.words & ABOUT_DATA or not re.search(
                "conf|opt|setting|param|flag", use.name, re.IGNORECASE
            ):
                return []
            readers = [
                (("attribute", reader), ("call", (key,)))
                for reader in (re.sub("set|update", "get", name, count=1), "read")
            ]
            return [((*owner, *steps), (key,)) for steps in (*readers, (("attribute", key),))]
    return []


def plain_getter(use: Use) -> Path | None:
    """The call of `get_x()` or its like, for a call of `set_x(value)`."""
    if not (use.path and use.call and len(use.call.args) == 1) or use.call.keywords or "seed" in use.words:
        return None
    if use.path[0][1] not in sys.modules or not (parts := _SETTER.fullmatch(str(use.path[-1][1]))):
        return None
    prefix, gap, subject = parts.groups()
    for name in (f"{prefix}get{gap}{subject}", f"is_{subject}", f"is_{subject}_enabled"):
        path = (*use.path[:-1], ("attribute", name))
        if callable(function := paths.find(path)) and _takes_no_arguments(function):
            return (*path, ("call", ()))
    return None


def _takes_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # A compiled function has no signature.
        return True
    return True
