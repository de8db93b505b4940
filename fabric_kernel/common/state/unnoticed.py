"""What an autosave leaves out where it can't use a copy of the process, and so walks the live objects."""

from __future__ import annotations

import contextvars
import sys
import threading
import traceback
import types
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.recipes import Unmovable
from fabric_kernel.common.state.session import Session, user_reducers

# A database is copied in one call, which a cell would have to wait for.
_MAX_DATABASE = 8 << 20
_SAVE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")

is_required: contextvars.ContextVar[bool] = contextvars.ContextVar("unnoticed", default=False)
"""Set during an autosave of live objects, which must change nothing and stop at once for a cell."""


def refuse_own_hooks(saving: Saving, value: Any) -> None:
    """A `__getstate__` that the user wrote may change its object. A reducer's contract forbids that."""
    kind = type(value)
    if (key := ("own hook", id(kind))) not in saving.memo:
        saving.memo[key] = _own_hook(saving.session, kind), kind
    if hook := saving.memo[key][0]:
        raise Unmovable(f"a {kind.__name__} with its own {hook}, which autosave does not run here")


def refuse_large_database(size: int) -> None:
    if is_required.get() and size > _MAX_DATABASE:
        raise Unmovable("a large database in memory, which autosave can't copy here without delaying a cell")


def thread_in_own_code(session: Session) -> str | None:
    """The name of another thread that is running code of a cell or of the workspace."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # It would hold itself, and with it all the saved variables.
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if frame and any(_is_own(session, each.f_globals) for each, _ in traceback.walk_stack(frame)):
            return thread.name
    return None


def _own_hook(session: Session, kind: type) -> str | None:
    if any(base is registered for base in kind.__mro__ for registered in user_reducers):
        return None
    for base in kind.__mro__:
        for name in _SAVE_HOOKS:
            hook = vars(base).get(name)
            if isinstance(hook, types.FunctionType) and _is_own(session, hook.__globals__):
                return name
    return None


def _is_own(session: Session, namespace: dict[str, Any]) -> bool:
    file = str(namespace.get("__file__"))
    return namespace is session.shell.user_global_ns or (session.holds(file) and "-packages" not in file)
