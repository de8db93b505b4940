"""Tells a page of the widgets that were made for another."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from fabric_kernel.common.state.kinds.widgets import live_widgets


def announce_widgets() -> None:
    """Send each one's `comm_open` again, after those of the widgets that its state names."""
    waiting = {f"IPY_MODEL_{model}": widget for model, widget in dict(live_widgets()).items()}

    def announce(value: Any) -> None:
        if isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                announce(item)
        elif isinstance(value, str) and value in waiting:
            with contextlib.suppress(Exception):  # A cell may be changing or closing it.
                publish(waiting.pop(value))

    def publish(widget: Any) -> None:
        module = sys.modules["ipywidgets.widgets.widget"]
        state, paths, buffers = module._remove_buffers(widget.get_state())
        announce(state)
        data, version = {"state": state, "buffer_paths": paths}, {"version": module.__protocol_version__}
        widget.comm.publish_msg("comm_open", data, version, buffers, target_name="jupyter.widget")

    announce(list(waiting))
