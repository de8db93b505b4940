"""A line of progress that appears within a second, changes in place, and goes away again."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from typing import Any

from fabric_kernel.gauges import Gauges
from fabric_kernel.reporter import printable

_FIRST_AFTER = 0.9
_EVERY = 0.2
_STYLE = "display:flex;gap:8px;align-items:center"


class ProgressLine:
    """`publish` sends a Jupyter message, given its type and content."""

    def __init__(self, publish: Callable[[str, dict[str, Any]], None]) -> None:
        self._publish = publish
        self._gauges = Gauges()
        self._timer: asyncio.TimerHandle | None = None
        self._display_id: str | None = None

    def update(self, text: str, done: float | None = None, total: float | None = None) -> None:
        self._gauges.update(text, done, total)
        if self._timer is None:
            delay = _EVERY if self._display_id else _FIRST_AFTER
            self._timer = asyncio.get_running_loop().call_later(delay, self._draw)

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._display_id:
            # An output can't be removed. One without data takes no room, and nbval finds nothing to compare.
            self._send("update_display_data", {})
        self._timer = self._display_id = None
        self._gauges = Gauges()

    def _draw(self) -> None:
        from html import escape

        self._timer = None
        if self._display_id is None:
            # It starts empty: tools that compare outputs ignore updates, so speed makes no difference.
            self._display_id = os.urandom(8).hex()
            self._send("display_data", {})
        lines, html = [], ""
        for text, share in self._gauges.read():
            lines.append(printable(text))
            bar = "<progress></progress>" if share is None else f'<progress value="{share:.3f}"></progress>'
            html += f'<div class="tex2jax_ignore" style="{_STYLE}">{bar}{escape(lines[-1])}</div>'
        self._send("update_display_data", {"text/plain": "\n".join(lines), "text/html": html})

    def _send(self, kind: str, data: dict[str, str]) -> None:
        self._publish(kind, {"data": data, "metadata": {}, "transient": {"display_id": self._display_id}})
