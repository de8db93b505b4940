"""`%load_ext fabric_kernel`: the `%fabric` commands in an ordinary IPython."""

from __future__ import annotations

from typing import Any


def load(shell: Any) -> None:
    from fabric_kernel.extension.extension import Extension
    from fabric_kernel.extension.hooks import Hooks

    if Extension.of(shell) is None:
        extension = Extension(shell)
        extension.open(Hooks(shell, extension).installed())


def unload(shell: Any) -> None:
    """Snapshot the current sandbox, end all that the extension started, and leave the shell as it was."""
    from fabric_kernel.extension.extension import Extension

    if extension := Extension.of(shell):
        extension.unload()
