"""The figures that a Python program draws, for `fabric run --json`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from fabric_kernel.common.requests import commands as commands_requests
from fabric_kernel.common.wire.jupyter import CHART_TYPE
from fabric_kernel.sandbox.live import LiveSandbox


class Figures:
    def __init__(self, sandbox: LiveSandbox) -> None:
        self._sandbox, self._file = sandbox, ""

    async def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """`env`, with what makes matplotlib record its figures."""
        changed = await self._sandbox.call(commands_requests.record_figures, env=dict(env))
        self._file = changed.get("FABRIC_CHARTS", "")
        return changed

    async def take(self) -> dict[str, Any]:
        with self._sandbox.channel(commands_requests.take_figures, file=self._file) as channel:
            results = [result async for line in channel for result in _decode(line)]
        return {"results": results, "charts": [each["chart"] for each in results if each["chart"]]}


def _decode(line: bytes) -> Iterator[dict[str, Any]]:
    """Nothing, for the last line of a program that was killed as it wrote."""
    try:
        formats = json.loads(line)
    except (ValueError, RecursionError):
        return
    if isinstance(formats, dict):
        yield {
            "text": formats.get("text/plain"),
            "png": formats.get("image/png"),
            "chart": formats.get(CHART_TYPE),
        }
