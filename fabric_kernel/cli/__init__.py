"""The `fabric` command."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from fabric_kernel import __version__
from fabric_kernel.config.folders import drop_from_import_path, find_root


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit code. After a signal it cleans up, then ends the process by that signal."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] in (["--version"], ["-V"], ["version"]):
        print(f"fabric {__version__}")
        return 0
    with contextlib.suppress(OSError):  # The current folder is gone, which a command will say.
        drop_from_import_path(find_root(Path.cwd()))
    try:
        from fabric_kernel.cli.runner import run

        return run(words)
    except KeyboardInterrupt:
        return 130
