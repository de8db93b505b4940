"""Which names in a shell are the user's variables."""

from __future__ import annotations

import re
from typing import Any

from fabric_kernel.agent.state.tracking import Session

HISTORY_NAME = re.compile(r"_{1,3}|_i{1,3}|_i?\d+")
INTERPRETER_NAMES = frozenset(
    f"__{name}__"
    for name in (
        *("name", "doc", "package", "loader", "spec", "builtin", "builtins", "file", "session"),
        *("annotations", "annotate", "conditional_annotations", "warningregistry", "vsc_ipynb_file"),
    )
)
_ABSENT = object()


def variables_of(session: Session) -> dict[str, Any]:
    hidden = session.shell.user_ns_hidden
    return {
        name: value
        for name, value in session.shell.user_ns.copy().items()
        if isinstance(name, str)
        and name not in INTERPRETER_NAMES
        # `%pylab` hides what it imports too.
        and not (
            hidden.get(name, _ABSENT) is value
            and (name in session.first_hidden or HISTORY_NAME.fullmatch(name))
        )
    }
