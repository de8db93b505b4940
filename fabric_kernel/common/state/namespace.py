"""Which names in a shell are the user's variables."""

from __future__ import annotations

import re
from typing import Any

from fabric_kernel.common.state.session import Session

RECENT_OUTPUTS = ("_", "__", "___")
HISTORY_NAME = re.compile(r"_{1,3}|_i{1,3}|_i?\d+")
INTERPRETER_NAMES = frozenset(
    f"__{name}__"
    for name in (
        *("name", "doc", "package", "loader", "spec", "builtin", "builtins", "file", "session"),
        *("annotations", "annotate", "conditional_annotations", "warningregistry", "vsc_ipynb_file"),
    )
)
_ABSENT = object()


def is_history(shell: Any, name: str, value: Any) -> bool:
    """Whether IPython put `value` there. The notebook may use such a name too, as in `for _ in`."""
    if name in RECENT_OUTPUTS and getattr(shell.displayhook, name, _ABSENT) is value:
        return True
    return shell.user_ns_hidden.get(name, _ABSENT) is value and HISTORY_NAME.fullmatch(name) is not None


class _SeenHistory(set[str]):
    """IPython adds two names with every cell. Each save would otherwise examine all of them again."""


def variables_of(session: Session) -> dict[str, Any]:
    shell, seen = session.shell, session.cache(_SeenHistory)
    hidden = shell.user_ns_hidden.get
    others = [
        (name, value)
        for name, value in shell.user_ns.copy().items()
        if name not in seen or hidden(name, _ABSENT) is not value
    ]
    seen.update(name for name, _ in others if isinstance(name, str) and HISTORY_NAME.fullmatch(name))
    return {
        name: value
        for name, value in others
        if isinstance(name, str)
        and name not in INTERPRETER_NAMES
        and not is_history(shell, name, value)
        # Not all that is hidden is the shell's: `%pylab` hides what it imports.
        and not (name in session.first_hidden and hidden(name, _ABSENT) is value)
    }
