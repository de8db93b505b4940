"""Passes a kernel's wish for a package to the host that offered it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os

from fabric_kernel.common.layout import Layout
from fabric_kernel.common.wire.channel import Channel

_PATIENCE = 60
"""Seconds that an import waits for a host whose connection has dropped."""


def socket_path(layout: Layout) -> str:
    return os.path.join(layout.sockets, "packages")


class Requests:
    """A wish is one line of JSON, and so is its answer. Hanging up takes the wish back."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._server: asyncio.AbstractServer | None = None
        self._host: Channel | None = None
        self._number = 0
        self._answers: dict[int, asyncio.Future[object]] = {}

    async def serve(self, host: Channel) -> None:
        """The host that offered last gets the wishes. Its first message says that it will."""
        self._server = self._server or await asyncio.start_unix_server(self._ask, socket_path(self._layout))
        self._host = host
        try:
            await host.send(b"")
            while reply := await host.receive_json():
                if (answer := self._answers.get(reply["number"])) and not answer.done():
                    answer.set_result(reply["change"])
        finally:
            if self._host is host:
                self._host = None

    async def _ask(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            names = json.loads(await reader.readline())
            if host := self._host:
                writer.write(json.dumps(await self._answer(host, names, reader)).encode())

    async def _answer(self, host: Channel, names: list[str], kernel: asyncio.StreamReader) -> object:
        number = self._number = self._number + 1
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        hung_up = asyncio.ensure_future(kernel.read())
        host.send_nowait(json.dumps({"number": number, "names": names}).encode())
        away = 0
        try:
            while self._host is host and away < _PATIENCE and not hung_up.done():
                await asyncio.wait([answer, hung_up], timeout=1, return_when=asyncio.FIRST_COMPLETED)
                if answer.done():
                    return answer.result()
                away = 0 if host.connected else away + 1
            host.send_nowait(json.dumps({"number": number}).encode())
            return None
        finally:
            hung_up.cancel()
            del self._answers[number]
