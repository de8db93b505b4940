"""One thing about a process that is carried."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from fabric_kernel.common.state.context import Loading, Saving


class Aspect(NamedTuple):
    name: str
    """Shown to users, and part of the stored format."""
    capture: Callable[[Saving], Any]
    apply: Callable[[Loading, Any], object]
    module: str = "sys"
    """It exists only once this is imported."""
    in_parts: bool = False
    """`capture` gives a dict, each of whose items is applied, or fails, on its own."""
    loss: str = "not carried: {label}, as {reason}."
    reset: Callable[[Any], object] | None = None
    """Given `module`, brings back its defaults, for a snapshot from before its import."""

    def is_present(self) -> bool:
        return self.module in sys.modules
