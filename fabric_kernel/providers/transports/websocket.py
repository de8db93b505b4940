"""A `Terminal` at the other end of a WebSocket. It needs `aiohttp`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class WebSocketTerminal:
    def __init__(self, session: Any, socket: Any, binary: bool) -> None:
        self._session, self._socket, self._binary = session, socket, binary

    @classmethod
    async def open(
        cls, url: str, *, binary: bool, headers: Mapping[str, str] | None = None, first: str | None = None
    ) -> WebSocketTerminal:
        """With `binary`, text messages are the service's own, and are skipped. `first` is sent at once.

        Returns when the service has said something, since it may drop what is typed before that.
        """
        import aiohttp

        session = aiohttp.ClientSession(trust_env=True)
        try:
            socket = await session.ws_connect(url, headers=headers)
            if first:
                await socket.send_str(first)
            await socket.receive(timeout=60)
        except BaseException:
            await session.close()
            raise
        return cls(session, socket, binary)

    async def send(self, text: bytes) -> None:
        await (self._socket.send_bytes(text) if self._binary else self._socket.send_str(text.decode()))

    async def receive(self) -> bytes:
        while (message := await self._socket.receive()).type.name in ("TEXT", "BINARY"):
            if message.data and isinstance(message.data, bytes):
                return message.data
            if message.data and not self._binary:
                return str(message.data).encode()
        return b""

    async def close(self) -> None:
        try:
            await self._socket.close()
        finally:
            await self._session.close()
