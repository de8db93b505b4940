"""Which names a cell bound, found at a cost that grows with neither the cells run nor the variables."""

from __future__ import annotations

import re
from functools import partial
from itertools import compress, takewhile
from operator import ne
from typing import Any

# Up to this many names, comparing them all takes about 50 µs.
FEW = 500
_GLOBAL_STATEMENT = re.compile(r"(?:^|[:;])[ \t]*global[ \t]+([\w, ]+)", re.MULTILINE)
_WORD = re.compile(r"\w+")
_NUMBERED = re.compile(r"_i?\d+")
_BINDS_UNSPELLED = re.compile(r"\b(globals|locals|vars|exec|user_ns|push|__main__)\b|import\s*\*|(?m:^\s*%)")


def declared_global(text: str) -> list[str]:
    return _WORD.findall(" ".join(_GLOBAL_STATEMENT.findall(text)))


class Bindings:
    """The id of what each name holds, but for the `_iN` and `_N` that IPython adds with every cell."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._ids: dict[Any, int] = {}
        self._declared: set[str] = set()
        self._newest_input: str | None = None
        self.start_over()

    def start_over(self) -> None:
        """Takes the namespace as it is now for nobody's doing."""
        self._ids, self._newest_input = {}, None
        self.bound_by("")

    def bound_by(self, text: str) -> list[Any]:
        """The names that changed while the cell `text` ran.

        Among many names, one that already existed is looked at only if the cell can be seen to reach it.
        """
        namespace, ids = self._shell.user_ns, self._ids
        self._declared.update(declared_global(text))
        if len(ids) <= FEW or _BINDS_UNSPELLED.search(text):
            names = list(ids)
        else:
            names = [*self._declared, *_WORD.findall(text)]
        names += self._added()
        now = list(map(id, map(namespace.get, names)))
        changed = dict(compress(zip(names, now, strict=True), map(ne, now, map(ids.get, names))))
        for name, identity in changed.items():
            if name in namespace:
                ids[name] = identity
            else:
                ids.pop(name, None)
        return [name for name in changed if name in ids]

    def _added(self) -> list[Any]:
        """A dict keeps its order, so new names come after the last `_iN` that was seen."""
        names = list(takewhile(partial(ne, self._newest_input), reversed(self._shell.user_ns)))
        hidden, added = self._shell.user_ns_hidden, []
        for name in reversed(names):
            if not (name in hidden and _NUMBERED.fullmatch(name)):
                added.append(name)
            elif name.startswith("_i"):
                self._newest_input = name
        return added
