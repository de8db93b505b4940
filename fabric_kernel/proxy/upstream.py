"""Connections from this computer to a server, by way of this computer's own proxy if it has one."""

from __future__ import annotations

import asyncio
import base64
import functools
import os
import socket
import ssl
import urllib.request
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import certifi
import h11

from fabric_kernel.common.loopback import PIECE
from fabric_kernel.proxy.policy import LOOPBACK_NAMES, Endpoint, Policy, Refusal
from fabric_kernel.proxy.streams import HttpPeer, SocketStream

_CONNECT_SECONDS = 30.0
_SECONDS_PER_ADDRESS = 5.0


class NextProxy(NamedTuple):
    endpoint: Endpoint
    headers: list[tuple[bytes, bytes]]
    """Its login, if it has one."""

    @classmethod
    def parse(cls, url: str) -> NextProxy:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme != "http":
            raise Refusal(
                502, "Fabric can pass requests on only to an http:// proxy. Change the proxy settings"
            )
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}".encode()
        headers = [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login))] if parts.username else []
        return cls(Endpoint.parse(parts.netloc.rpartition("@")[2], 80), headers)

    def tunnel_request(self, endpoint: Endpoint) -> h11.Request:
        return h11.Request(
            method="CONNECT", target=str(endpoint), headers=[(b"Host", str(endpoint).encode()), *self.headers]
        )


class Upstream(NamedTuple):
    stream: SocketStream
    proxy: NextProxy | None
    """Set if plain requests go to this proxy, and so must name their whole URL."""


def extra_certificates() -> list[str]:
    """The files of authorities that the user has told this computer's programs to trust."""
    paths = {os.environ.get(name, "") for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")}
    return sorted(filter(os.path.isfile, paths))


class Dialer:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    async def open(self, endpoint: Endpoint, scheme: str) -> Upstream:
        """`scheme` is `http`, `https`, or `tunnel` for bytes that the proxy does not read."""
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                return await self._open(endpoint, scheme)
        except ssl.SSLCertVerificationError as error:
            raise Refusal(
                502, f"The certificate of {endpoint.host} is not trusted: {error.verify_message}"
            ) from None
        except (OSError, h11.ProtocolError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise Refusal(502, f"The computer that runs Fabric can't reach {endpoint}: {cause}") from None

    async def _open(self, endpoint: Endpoint, scheme: str) -> Upstream:
        proxy = await asyncio.to_thread(_own_proxy, endpoint, "http" if scheme == "http" else "https")
        try:
            addresses = await _resolve(endpoint)
        except socket.gaierror:
            if proxy is None:
                raise
            addresses = []  # Behind a company's proxy, often only that proxy can look names up.
        for address in addresses:
            self._policy.check_address(endpoint, address)
        if proxy:
            stream = await _connect(await _resolve(proxy.endpoint), proxy.endpoint.port)
        else:
            stream = await _connect(addresses, endpoint.port)
        try:
            if proxy and scheme != "http":
                await _open_tunnel(stream, proxy, endpoint)
            if scheme == "https":
                await stream.writer.start_tls(self._context, server_hostname=endpoint.host)
        except BaseException:
            stream.writer.transport.abort()
            raise
        return Upstream(stream, proxy if scheme == "http" else None)

    @functools.cached_property
    def _context(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        for path in extra_certificates() or [certifi.where()]:
            context.load_verify_locations(path)
        return context


def _own_proxy(endpoint: Endpoint, scheme: str) -> NextProxy | None:
    proxies = urllib.request.getproxies()
    url = proxies.get(scheme) or proxies.get("all")
    if not url or endpoint.host in LOOPBACK_NAMES or urllib.request.proxy_bypass(str(endpoint)):
        return None
    return NextProxy.parse(url)


async def _resolve(endpoint: Endpoint) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(*endpoint, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(each[4][0]) for each in found))


async def _connect(addresses: list[str], port: int) -> SocketStream:
    """By address, since a name that is looked up again may lead somewhere that was not checked."""
    for address in addresses[:-1]:
        try:
            async with asyncio.timeout(_SECONDS_PER_ADDRESS):
                return SocketStream(*await asyncio.open_connection(address, port, limit=PIECE))
        except OSError:
            continue
    return SocketStream(*await asyncio.open_connection(addresses[-1], port, limit=PIECE))


async def _open_tunnel(stream: SocketStream, proxy: NextProxy, endpoint: Endpoint) -> None:
    peer = HttpPeer(stream, h11.CLIENT)
    await peer.send(proxy.tunnel_request(endpoint))
    await peer.send(h11.EndOfMessage())
    status = (await peer.receive()).status_code
    if status // 100 != 2:
        raise Refusal(502, f"The proxy of the computer that runs Fabric answered {status} for {endpoint}")
    stream.reader.feed_data(peer.unread)
