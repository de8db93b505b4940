"""One connection from the sandbox: who may use it, where it leads, and whether it is decrypted."""

from __future__ import annotations

import asyncio
import base64
import hmac
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import h11

from fabric_kernel.common.requests.proxy import Decision
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.config.log import log
from fabric_kernel.proxy.placeholders import Swap
from fabric_kernel.proxy.policy import Endpoint, Policy, Refusal
from fabric_kernel.proxy.relay import Relay, header, headers_for_server, with_secrets
from fabric_kernel.proxy.streams import ChannelStream, HttpPeer, TlsServerStream, both_ways, copy
from fabric_kernel.proxy.upstream import Dialer, NextProxy, Upstream

if TYPE_CHECKING:
    from fabric_kernel.proxy.authority import Authority

_FIRST_REQUEST_SECONDS = 30.0
_TLS_HANDSHAKE = b"\x16"
_ESTABLISHED = h11.Response(status_code=200, headers=[], reason="Connection established")


@dataclass
class Shared:
    """What all connections of one sandbox have in common."""

    policy: Policy
    dialer: Dialer
    authority: Authority | None
    login: str = field(repr=False)
    tell_user: Callable[[str], None]
    sandbox_proxies: dict[str, str] = field(default_factory=dict, repr=False)
    """The machine's own proxy settings, for the connections that it makes itself."""


class Connection:
    def __init__(self, shared: Shared, channel: Channel) -> None:
        self._shared, self._policy, self._channel = shared, shared.policy, channel
        self._stream = ChannelStream(channel)
        self._client = HttpPeer(self._stream, h11.SERVER)
        self._is_carried = False
        self._tunnel: Endpoint | None = None
        self._scheme = "http"
        self._server: tuple[Endpoint, Upstream, HttpPeer] | None = None

    async def serve(self, first: bytes) -> None:
        """Raises `FabricError` if the client or the link goes away."""
        try:
            await self._serve(first)
        except Refusal as refusal:
            await self._refuse(refusal)
        except (OSError, h11.ProtocolError) as error:
            # The error's text may quote a header, and so a secret.
            log.debug("A proxied connection ended with %s", type(error).__name__)
            await self._refuse(
                Refusal(502, "The connection broke, or what came over it was not HTTP/1.1"), tell=False
            )
        finally:
            self._drop_server()
        self._stream.finish()

    async def _serve(self, first: bytes) -> None:
        request = await self._first_request(first)
        if not isinstance(request, h11.Request):
            return
        expected = b"Basic " + base64.b64encode(self._shared.login.encode())
        if not hmac.compare_digest(header(request, b"proxy-authorization"), expected):
            raise Refusal(407, "This proxy needs the login that is in HTTPS_PROXY")
        is_tunnel = request.method == b"CONNECT"
        endpoint = Endpoint.parse(request.target.decode(), 0) if is_tunnel else self._locate(request)[0]
        if not self._policy.carries(endpoint):
            await self._leave_to_sandbox(request, endpoint)
            return
        await self._carry()
        if is_tunnel:
            await self._client.receive()
            if not self._policy.has_secret(endpoint):
                await self._pass_unread(endpoint)
                return
            await self._enter_tunnel(endpoint)
            request = await self._client.receive()
        while isinstance(request, h11.Request):
            await self._forward(request)
            if not self._client.start_next_request():
                return
            request = await self._client.receive()

    async def _first_request(self, data: bytes) -> object:
        """The agent reads on only when told to, so that the connection can still be left to it."""
        async with asyncio.timeout(_FIRST_REQUEST_SECONDS):
            self._client.state.receive_data(data)
            while (event := self._client.state.next_event()) is h11.NEED_DATA:
                await self._channel.send_json(Decision(do="read on"))
                self._client.state.receive_data(await self._stream.read())
        return event

    async def _carry(self) -> None:
        if not self._is_carried:
            self._is_carried = True
            await self._channel.send_json(Decision(do="carry"))

    async def _leave_to_sandbox(self, request: h11.Request, endpoint: Endpoint) -> None:
        """Have the sandbox use its own network, so that only what needs this computer crosses the link."""
        is_tunnel, proxies = request.method == b"CONNECT", self._shared.sandbox_proxies
        url = (
            None
            if proxy_bypass_environment(str(endpoint), proxies)
            else proxies.get("https" if is_tunnel else "http")
        )
        proxy = NextProxy.parse(url) if url else None
        for_client, head = b"", None
        if not is_tunnel:
            # The next request on this connection could be for another host.
            headers = headers_for_server(request, b"connection")
            headers.append((b"Connection", b"upgrade" if header(request, b"upgrade") else b"close"))
            target = request.target if proxy else self._locate(request)[1]
            head = h11.Request(
                method=request.method, target=target, headers=headers + (proxy.headers if proxy else [])
            )
        elif proxy:
            head = proxy.tunnel_request(endpoint)
        else:
            for_client = self._client.state.send(_ESTABLISHED) or b""
        for_server = (head and h11.Connection(h11.CLIENT).send(head)) or b""
        host, port = proxy.endpoint if proxy else endpoint
        await self._channel.send_json(Decision(do="connect", host=host, port=port))
        await self._channel.send(for_client)
        await self._channel.send(for_server + self._client.unread)

    async def _pass_unread(self, endpoint: Endpoint) -> None:
        server = (await self._reach(endpoint, "tunnel"))[0].stream
        await self._client.send(_ESTABLISHED)
        await both_ways(copy(self._stream, server, self._client.unread), copy(server, self._stream))

    async def _enter_tunnel(self, endpoint: Endpoint) -> None:
        """Answer in the server's place, since its requests are to get a secret."""
        assert self._shared.authority
        await self._client.send(_ESTABLISHED)
        first, self._tunnel = self._client.unread or await self._stream.read(), endpoint
        if first.startswith(_TLS_HANDSHAKE):
            decrypted = TlsServerStream(
                self._stream, self._shared.authority.context_for(endpoint.host), first
            )
            self._client, self._scheme = HttpPeer(decrypted, h11.SERVER), "https"
        else:
            self._client = HttpPeer(self._stream, h11.SERVER, first)

    async def _forward(self, request: h11.Request) -> None:
        endpoint, path = self._locate(request)
        if not self._policy.carries(endpoint):
            self._drop_server()
            raise ConnectionAbortedError  # Clients try again on a new connection, which the sandbox can take.
        swap, headers = None, headers_for_server(request)
        if self._policy.has_secret(endpoint):
            swap, headers = self._add_secrets(request, endpoint)
        upstream, server = await self._reach(endpoint, self._scheme)
        if upstream.proxy:
            path, headers = f"http://{endpoint}".encode() + path, headers + upstream.proxy.headers
        await Relay(self._client, server, swap).run(
            h11.Request(method=request.method, target=path, headers=headers)
        )
        if not server.start_next_request():
            self._drop_server()

    def _add_secrets(
        self, request: h11.Request, endpoint: Endpoint
    ) -> tuple[Swap, list[tuple[bytes, bytes]]]:
        # Servers that share an address tell sites apart by this header.
        if Endpoint.parse(header(request, b"host").decode("latin-1"), endpoint.port) != endpoint:
            raise Refusal(403, f"A request to {endpoint.host} names another site in its Host header")
        # All are hidden in the answer, since the server may have kept one from an earlier request.
        swap = Swap(self._policy.credentials)
        allowed = Swap(self._policy.secrets_for(endpoint, is_encrypted=self._scheme == "https"))
        headers = with_secrets(request, allowed)
        if headers != with_secrets(request, Swap(self._policy.secrets_for(endpoint, is_encrypted=True))):
            raise Refusal(
                403,
                f"A secret is not sent unencrypted. Use https, or name the port: --secret NAME@{endpoint}",
            )
        swap.echoes |= allowed.echoes
        return swap, headers

    def _locate(self, request: h11.Request) -> tuple[Endpoint, bytes]:
        """The server that a request is for, and its path there."""
        if self._tunnel and request.target.startswith(b"/"):
            return self._tunnel, request.target
        match = re.fullmatch(rb"(?i:http|ws)://([^/?#@]+)(/.*|\?.*)?", request.target)
        if self._tunnel or not match:
            raise Refusal(400, "A proxy takes CONNECT, or a whole http:// URL")
        path = match[2] or b""
        return Endpoint.parse(match[1].decode(), 80), path if path.startswith(b"/") else b"/" + path

    async def _reach(self, endpoint: Endpoint, scheme: str) -> tuple[Upstream, HttpPeer]:
        if self._server is None or self._server[0] != endpoint or _has_ended(self._server[1]):
            self._drop_server()
            upstream = await self._shared.dialer.open(endpoint, scheme)
            self._server = endpoint, upstream, HttpPeer(upstream.stream, h11.CLIENT)
        return self._server[1:]

    def _drop_server(self) -> None:
        if self._server:
            self._server[1].stream.writer.close()
            self._server = None

    async def _refuse(self, refusal: Refusal, *, tell: bool = True) -> None:
        """For a refused tunnel, most clients show only the status line, so the reason goes there too."""
        if tell and refusal.status in (403, 502):
            self._shared.tell_user(f"{refusal}.")
        await self._carry()
        if self._client.state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return
        reason = re.sub("[^ -~]", "?", f"Fabric: {refusal}")
        headers = [
            ("Connection", "close"),
            ("Content-Type", "text/plain"),
            ("Content-Length", str(len(reason) + 2)),
        ]
        headers += [("Proxy-Authenticate", 'Basic realm="Fabric"')] if refusal.status == 407 else []
        try:
            await self._client.send(h11.Response(status_code=refusal.status, headers=headers, reason=reason))
            await self._client.send(h11.Data(f"{reason}.\n".encode()))
        except (OSError, h11.LocalProtocolError):
            return  # The client's TLS has failed, or it asked with HEAD, whose answer has no body.


def _has_ended(upstream: Upstream) -> bool:
    return upstream.stream.reader.at_eof() or upstream.stream.writer.is_closing()
