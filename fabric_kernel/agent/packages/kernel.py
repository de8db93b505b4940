"""What the kernel's own process does about packages."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fabric_kernel.agent.packages import finder, lab_extensions
from fabric_kernel.common.requests import packages as packages_requests

if TYPE_CHECKING:
    from fabric_kernel.common.shell.context import Context


def set_up(shell: Any) -> None:
    """Call it once, as the kernel starts."""
    finder.note_path_files()
    lab_extensions.watch(shell)
    if os.path.exists(os.path.join(sys.base_prefix, "conda-meta", "history")):
        for name in ("conda", "mamba", "micromamba"):
            if magic := shell.find_line_magic(name):
                shell.register_magic_function(_beneath_the_layer(magic), "line", name)


def _beneath_the_layer(magic: Callable[[str], Any]) -> Callable[[str], Any]:
    """IPython finds the conda environment by `sys.prefix`, which here names the layer over it."""

    @functools.wraps(magic)
    def run(line: str) -> Any:
        layer = sys.prefix, sys.executable
        sys.prefix, sys.executable = sys.base_prefix, os.path.join(sys.base_prefix, "bin", "python")
        try:
            return magic(line)
        finally:
            sys.prefix, sys.executable = layer

    return run


@packages_requests.refresh.handler
def refresh(context: Context, change: packages_requests.Change) -> list[str]:
    return finder.adopt(change)


@packages_requests.take_offer.handler
def take_offer(context: Context) -> None:
    finder.start()
    shell = context.shell
    if isinstance(getattr(sys, "last_value", None), ImportError) and shell.execution_count <= 1:
        # A startup file of the IPython profile imported a package before it was on offer.
        del sys.last_value
        shell.parent.init_extensions()
        shell.parent.init_code()
