"""Tells a cell that a package which it installed also needs to be where Jupyter runs.

Plotly and widget libraries draw with a JupyterLab extension. Fabric does not bring that home, since it would
run a sandbox's JavaScript in every notebook.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any


def watch(shell: Any) -> None:
    before: set[str] | None = None

    def begin(cell: Any) -> None:
        nonlocal before
        before = _packages_with_extensions() if "install" in (cell.raw_cell or "") else None

    def end(_: Any) -> None:
        if before is not None and (names := " ".join(sorted(_packages_with_extensions() - before))):
            print(
                f"JupyterLab needs its own copy of {names} to draw with it. If outputs stay blank, run "
                f"`pip install {names}` in a terminal of JupyterLab's environment, and reload the page.",
                file=sys.stderr,
                flush=True,
            )

    shell.events.register("pre_run_cell", begin)
    shell.events.register("post_run_cell", end)


def _packages_with_extensions() -> set[str]:
    if not os.path.isdir(os.path.join(sys.prefix, "share", "jupyter", "labextensions")):
        return set()
    import importlib.metadata
    import sysconfig

    found = set()
    for package in importlib.metadata.distributions(path=[sysconfig.get_path("purelib")]):
        with contextlib.suppress(KeyError, OSError, ValueError):  # Another kernel may be installing it.
            if "share/jupyter/labextensions/" in (package.read_text("RECORD") or ""):
                found.add(package.metadata["Name"])
    return found - {None}
