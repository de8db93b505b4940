"""Saves and loads a notebook's live Python state.

`session` watches cells. `saver` turns each variable into a record of instructions (`writer`), which
`loader` carries out (`reader`). `kinds` knows how to rebuild each type, and `process` what cells change
outside their variables. Only `session`, what it imports, and `shadows` are imported at a kernel's start.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fabric_kernel.common.state.session import register_reducer, session_of, track
from fabric_kernel.common.state.shadows import libraries_first

if TYPE_CHECKING:
    from fabric_kernel.common.state.storage import Sink, Source

__all__ = ["load", "register_reducer", "save", "track"]


def save(shell: Any, sink: Sink, names: list[str] | None = None) -> dict[str, Any]:
    """Stores the variables and the process's state, or only `names`, and describes them as JSON.

    Open files are flushed, so read the workspace after this. Nothing else changes, and a
    KeyboardInterrupt at any moment does no damage.
    """
    with libraries_first(session_of(shell)):
        from fabric_kernel.common.state.context import undisturbed
        from fabric_kernel.common.state.saver import save_state

        # The collector resumes only once the save's own tables are freed, or it would go through them all.
        with undisturbed():
            return save_state(shell, sink, names)


def load(
    shell: Any,
    saved: dict[str, Any],
    source: Source,
    *,
    replace: bool = True,
    on_variable: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Brings back what `save` described, running code from it. The workspace's files must be in place.

    The report's `not_carried` and `notices` include those of the save.
    """
    with libraries_first(session_of(shell)) as finder:
        from fabric_kernel.common.state.loader import load_state

        return load_state(shell, saved, source, replace, on_variable or (lambda name: None), finder.homes)
