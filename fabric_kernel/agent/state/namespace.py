"""Which names in a shell are the user's variables."""

from __future__ import annotations

import re
from typing import Any

from fabric_kernel.agent.state.tracking import Session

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


def variables_of(session: Session) -> dict[str, Any]:
    shell = session.shell
    return {
        name: value
        for name, value in shell.user_ns.copy().items()
        if isinstance(name, str)
        and name not in INTERPRETER_NAMES
        and not is_history(shell, name, value)
        # Not all that is hidden is the shell's: `%pylab` hides what it imports.
        and not (name in session.first_hidden and shell.user_ns_hidden.get(name, _ABSENT) is value)
    }
