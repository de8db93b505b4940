"""`%load_ext fabric_kernel`: the `%fabric` commands in an ordinary IPython."""

from __future__ import annotations

from typing import Any


def load(shell: Any) -> None:
    from fabric_kernel.extension.door import Door

    if Door.of(shell) is None:
        Door(shell).open()


def unload(shell: Any) -> None:
    """Snapshot the current sandbox, end all that the extension started, and leave the shell as it was."""
    from fabric_kernel.extension.door import Door

    if door := Door.of(shell):
        door.unload()
