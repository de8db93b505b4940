"""Shows output that was recorded: a job's, or an earlier cell's."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from fabric_kernel.commands.spec import Call
from fabric_kernel.jobs.output import Output
from fabric_kernel.sandbox.shell import KeptOutput
from fabric_kernel.sandbox.tasks import cancel

COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_SHOW_EVERY = 0.1
# Jupyter's server drops messages beyond 3,000 in three seconds.
_UNPACED, _SECONDS_EACH = 500, 0.0013


class Replay:
    """Shows each output once and in order. For `--json` it keeps them instead."""

    def __init__(self, call: Call, read_new: Callable[[], Iterable[Output]]) -> None:
        self._frontend, self._keeps = call.frontend, call.has("json")
        self._read_new, self._kept = read_new, KeptOutput()
        self._results: list[dict[str, Any]] = []
        self._error: dict[str, Any] | None = None

    async def catch_up(self) -> None:
        for count, (kind, content) in enumerate(self._read_new()):
            if not self._keeps:
                self._frontend.end_progress()
                await self._frontend.replay(kind, content)
                await asyncio.sleep(_SECONDS_EACH if count > _UNPACED else 0)
            elif kind == "stream":
                self._kept.add(content["name"], content["text"])
            elif kind == "error":
                self._error = content
            elif kind == "display_data" and content["data"] and self._kept.make_room(len(str(content))):
                self._results.append(content["data"])

    async def during(self, work: Awaitable[object]) -> None:
        task = asyncio.ensure_future(work)
        try:
            await self.catch_up()
            while not task.done():
                await asyncio.wait([task], timeout=_SHOW_EVERY)
                await self.catch_up()
            await self.catch_up()  # It may have ended while the last were being shown.
            task.result()
        finally:
            await cancel(task)

    @property
    def traceback(self) -> str:
        return COLOURS.sub("", "\n".join(self._error["traceback"])) if self._error else ""

    def data(self) -> dict[str, Any]:
        kept = {
            "results": self._results,
            "traceback": self.traceback or None,
            "truncated": self._kept.truncated,
        }
        return {**self._kept.texts(), **kept}
