"""The garbage collector of Fabric's own long-lived processes."""

from __future__ import annotations

import gc
import time

_SLOW_SECONDS = 0.1
_USUAL, _SELDOM = (700, 10, 10), (700, 10, 200)


def start_collecting() -> None:
    """Call once the imports are done. They make no garbage worth looking for."""
    began = 0.0

    def space_out_slow_ones(phase: str, info: dict[str, int]) -> None:
        """Full collections would double the time of a large project's bookkeeping."""
        nonlocal began
        if info["generation"] == 2 and phase == "start":
            began = time.thread_time()
        elif info["generation"] == 2:
            gc.set_threshold(*_SELDOM if time.thread_time() - began > _SLOW_SECONDS else _USUAL)

    gc.freeze()
    gc.callbacks.append(space_out_slow_ones)
    gc.enable()
