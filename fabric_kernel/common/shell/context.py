"""What an operation on the shell is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from fabric_kernel.common.layout import Layout


class Context(NamedTuple):
    shell: Any
    layout: Layout
    progress: Callable[[str], None]
    """Tells the host one short line. It arrives even if the process crashes right after."""
