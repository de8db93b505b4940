"""Notebooks that a cell names, as `%run other.ipynb` does. Only those are sent."""

from __future__ import annotations

import contextlib
import posixpath
import re

from fabric_kernel.common.files.rules import NOTEBOOK, Rules, is_notebook
from fabric_kernel.common.files.stamps import walk
from fabric_kernel.common.files.tree import Tree

# A name that is put together as the cell runs: a glob, an f-string, a shell variable, a sum of strings.
_COMPUTED = re.compile(r"""(?:[*}\]]|%s|\$\w+|\+\s*["'])\.ipynb""")
_MAX_BYTES = 64 << 20


def named_notebooks(root: str, rules: Rules, code: str, own: str) -> set[str]:
    """Those whose names are in `code`, or in a notebook that it names. `own` counts only by name. Blocks."""

    def include(path: str, is_folder: bool) -> bool:
        if is_folder:
            return rules.sends(path, True)
        return is_notebook(path) and rules.why_not_sent(path) == NOTEBOOK

    left = {path for path, stamp in walk(root, include) if not stamp.is_folder}
    found, texts = set[str](), [code]
    with Tree(root) as tree:
        while texts and left:
            text = texts.pop().replace("\\", "")
            named = {path for path in left if _is_named(posixpath.basename(path), text)}
            if _COMPUTED.search(text):
                named |= left - {own}
            found, left = found | named, left - named
            for path in named:
                with contextlib.suppress(OSError), tree.open(path, settle=False)[0] as file:
                    texts.append(file.read(_MAX_BYTES).decode(errors="replace"))
    return found


def _is_named(name: str, text: str) -> bool:
    return name in text and re.search(rf"(?<![\w-]){re.escape(name)}", text) is not None
