"""One request and its answer, passed between a sandbox's client and a server."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Iterator

import h11
from wsproto.frame_protocol import FrameProtocol, Opcode, ParseFailed

from fabric_kernel.common.loopback import PIECE
from fabric_kernel.proxy.placeholders import ConcealedStream, Swap
from fabric_kernel.proxy.policy import Refusal
from fabric_kernel.proxy.streams import HttpPeer, both_ways, copy

Headers = list[tuple[bytes, bytes]]

_FOR_THE_PROXY = (b"proxy-authorization", b"proxy-connection")
# With compression, an echo of a secret could not be recognised.
_COMPRESSION = (b"accept-encoding", b"sec-websocket-extensions")


def header(message: h11.Request | h11.Response | h11.InformationalResponse, name: bytes) -> bytes:
    return b", ".join(value for each, value in message.headers if each == name)


def headers_for_server(request: h11.Request, *without: bytes) -> Headers:
    dropped = (*_FOR_THE_PROXY, *without)
    return [(name, value) for name, value in request.headers.raw_items() if name.lower() not in dropped]


def with_secrets(request: h11.Request, swap: Swap) -> Headers:
    """A server may send a browser to the address in `Host`, so no secret goes there."""
    is_websocket = header(request, b"upgrade").lower() == b"websocket"
    kept = headers_for_server(request, *_COMPRESSION, *(() if is_websocket else (b"upgrade",)))
    headers = [(name, value if name.lower() == b"host" else swap.reveal(value)) for name, value in kept]
    return [*headers, (b"Accept-Encoding", b"identity")]


class Relay:
    def __init__(self, client: HttpPeer, server: HttpPeer, swap: Swap | None) -> None:
        """With `swap`, the answer may echo a secret."""
        self._client, self._server, self._swap = client, server, swap

    async def run(self, request: h11.Request) -> None:
        await self._server.send(request)
        # A server may answer before it has read the body, and a client may wait to be asked for it.
        sending = asyncio.create_task(self._send_body())
        answering = asyncio.create_task(self._pass_answer())
        try:
            await asyncio.wait([sending, answering], return_when=asyncio.FIRST_COMPLETED)
            if sending.done() and not isinstance(sending.exception(), OSError):
                sending.result()
            has_switched = await answering
        finally:
            sending.cancel()
            answering.cancel()
            await asyncio.gather(sending, answering, return_exceptions=True)
        if has_switched:
            client, server = self._client, self._server
            inward = (
                self._pass_frames(self._swap)
                if self._swap
                else copy(server.stream, client.stream, server.unread)
            )
            await both_ways(copy(client.stream, server.stream, client.unread), inward)

    async def _send_body(self) -> None:
        while isinstance(event := await self._client.receive(), h11.Data):
            await self._server.send(event)
        await self._server.send(h11.EndOfMessage())

    async def _pass_answer(self) -> bool:
        """Returns whether the connection has switched to another protocol."""
        while isinstance(answer := await self._server.receive(), h11.InformationalResponse):
            await self._client.send(
                h11.InformationalResponse(
                    status_code=answer.status_code,
                    headers=self._headers(answer),
                    reason=self._conceal(answer.reason),
                )
            )
            if answer.status_code == 101:
                return True
        headers, inflater = self._headers(answer), None
        if self._swap and (coding := header(answer, b"content-encoding").lower()) not in (b"", b"identity"):
            if coding not in (b"gzip", b"x-gzip", b"deflate"):
                raise Refusal(502, "The server's answer is compressed in a way that may hide a secret")
            inflater = _Inflater()
            headers = [
                each for each in headers if each[0].lower() not in (b"content-encoding", b"content-length")
            ]
        await self._client.send(
            h11.Response(status_code=answer.status_code, headers=headers, reason=self._conceal(answer.reason))
        )
        body = ConcealedStream(self._swap) if self._swap else None
        while isinstance(event := await self._server.receive(), h11.Data):
            for piece in inflater.feed(event.data) if inflater else [event.data]:
                await self._pass_data(body.feed(piece) if body else piece)
        await self._pass_data(body.feed(b"", is_last=True) if body else b"")
        await self._client.send(h11.EndOfMessage())
        return False

    async def _pass_data(self, data: bytes) -> None:
        if data:  # An empty chunk would end the body.
            await self._client.send(h11.Data(data))

    async def _pass_frames(self, swap: Swap) -> None:
        """Pass on a WebSocket's messages from the server, without secrets."""
        incoming, outgoing = (
            FrameProtocol(client=True, extensions=[]),
            FrameProtocol(client=False, extensions=[]),
        )
        message, data = ConcealedStream(swap), self._server.unread or await self._server.stream.read()
        while data:
            incoming.receive_bytes(data)
            try:
                frames = list(incoming.received_frames())
            except ParseFailed:
                break
            for frame in frames:
                payload, is_last = frame.payload, frame.message_finished
                if isinstance(payload, tuple):
                    code, reason = payload
                    sent = outgoing.close(code, swap.conceal(reason.encode()).decode() or None)
                elif isinstance(payload, str):
                    sent = outgoing.send_data(
                        message.feed(payload.encode(), is_last=is_last).decode(), is_last
                    )
                elif frame.opcode is Opcode.BINARY:
                    sent = outgoing.send_data(message.feed(bytes(payload), is_last=is_last), is_last)
                else:
                    sent = (outgoing.ping if frame.opcode is Opcode.PING else outgoing.pong)(
                        swap.conceal(bytes(payload))
                    )
                await self._client.stream.write(bytes(sent))
            data = await self._server.stream.read()
        self._client.stream.finish()

    def _headers(self, answer: h11.Response | h11.InformationalResponse) -> Headers:
        return [(self._conceal(name), self._conceal(value)) for name, value in answer.headers.raw_items()]

    def _conceal(self, text: bytes) -> bytes:
        return self._swap.conceal(bytes(text)) if self._swap else text


class _Inflater:
    """Unpacks an answer that is compressed although the request asked for none, in pieces of bounded size."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def feed(self, data: bytes) -> Iterator[bytes]:
        try:
            while piece := self._zlib.decompress(data, PIECE):
                yield piece
                data = self._zlib.unconsumed_tail
        except zlib.error:
            raise Refusal(502, "The server's compressed answer is damaged") from None
