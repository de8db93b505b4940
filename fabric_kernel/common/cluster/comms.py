"""The `fabric://` scheme: Dask's own streams, over the shortest way between two sandboxes.

An address is `fabric://ID:PORT`, followed by `/NETWORK/HOST` if it also listens with TLS at HOST:PORT.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from distributed.comm.core import BaseListener, CommClosedError, Connector
from distributed.comm.registry import Backend, backends
from distributed.comm.tcp import MAX_BUFFER_SIZE, TCP, TLS, TLSListener
from distributed.security import Security
from tornado.iostream import IOStream

from fabric_kernel.common.cluster.sockets import listening_socket, relay_socket
from fabric_kernel.common.requests.cluster import Member

PREFIX = "fabric://"
_PORT = 1
"""Of an address without TLS, where it only names a Unix socket."""
_DIRECT_SECONDS = 3.0
_BACKLOG = 2048
_SEND_BUFFER = 4 << 20
_LEFTOVER_SECONDS = 60.0


class Address(NamedTuple):
    id: str
    port: int
    network: str = ""
    host: str = ""

    @classmethod
    def parse(cls, text: str) -> Address:
        name, *direct = text.removeprefix(PREFIX).split("/")
        sandbox_id, _, port = name.partition(":")
        return cls(sandbox_id, int(port or 0), *direct)

    def __str__(self) -> str:
        return f"{PREFIX}{self.id}:{self.port}" + (f"/{self.network}/{self.host}" if self.network else "")


class Transport(Backend, Connector):
    """Making one registers it with Dask."""

    def __init__(self, member: Member, on_connect: Callable[[TCP], None]) -> None:
        """`on_connect` gets each new connection, whichever end opened it."""
        self.member, self.on_connect = member, on_connect
        self.own = Address(member["id"], 0)
        pem = member["certificate"]
        self.security = Security(tls_ca_file=pem, tls_worker_cert=pem) if member["network"] else None
        self._tls = self.security and self.security.get_connection_args("worker")["ssl_context"]
        self._unreachable: set[Address] = set()
        backends[PREFIX.removesuffix("://")] = self

    def get_connector(self) -> Connector:
        return self

    def get_listener(self, loc: str, handle_comm: Any, deserialize: bool, **options: Any) -> _Listener:
        return _Listener(self, handle_comm, deserialize, options.get("allow_offload", True))

    def get_address_host(self, loc: str) -> str:
        return Address.parse(loc).id

    def get_address_host_port(self, loc: str) -> tuple[str, int]:
        return Address.parse(loc)[:2]

    def resolve_address(self, loc: str) -> str:
        return loc

    def get_local_address_for(self, loc: str) -> str:
        return self.own.id

    def shared_socket(self, address: Address) -> str:
        folder = self.member["shared_folder"]
        return folder and os.path.join(folder, f"{address.id}-{address.port}")

    async def connect(self, address: str, deserialize: bool = True, **_: Any) -> TCP:
        peer = Address.parse(address)
        if stream := await self._over_network(peer):
            comm: TCP = TLS(stream, str(self.own), str(peer), deserialize)
        else:
            stream = self._on_this_machine(peer) or self._through_host(peer)
            comm = TCP(stream, str(self.own), str(peer), deserialize)
        self.on_connect(comm)
        return comm

    async def _over_network(self, peer: Address) -> IOStream | None:
        if not self._tls or peer.network != self.member["network"]:
            return None
        if peer.id == self.own.id or peer in self._unreachable:
            return None
        stream = IOStream(socket.socket(), max_buffer_size=MAX_BUFFER_SIZE)
        try:
            await asyncio.wait_for(stream.connect((peer.host, peer.port)), _DIRECT_SECONDS)
            return await stream.start_tls(False, self._tls)
        except (OSError, asyncio.TimeoutError):  # A firewall or a network policy.
            stream.close()
            self._unreachable.add(peer)
            return None

    def _on_this_machine(self, peer: Address) -> IOStream | None:
        own_folder = listening_socket(peer.id, peer.port)
        with contextlib.suppress(OSError):  # It is elsewhere.
            # Anyone can make a folder in /tmp under the name of a sandbox that is elsewhere.
            if os.lstat(os.path.dirname(own_folder)).st_uid == os.getuid():
                return _open(own_folder)
        with contextlib.suppress(OSError):  # It is on another engine, or the engine can't share sockets.
            if shared := self.shared_socket(peer):
                return _open(shared)
        return None

    def _through_host(self, peer: Address) -> IOStream:
        return _open(relay_socket(self.own.id), f"{peer.id} {peer.port}\n".encode())


class _UnixSocket(socket.socket):
    def setsockopt(self, level: int, *arguments: Any) -> None:
        if level == socket.SOL_SOCKET:  # Dask sets TCP's options on every stream.
            super().setsockopt(level, *arguments)


def _stream(connection: socket.socket) -> IOStream:
    unix = _UnixSocket(fileno=connection.detach())
    unix.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    return IOStream(unix, max_buffer_size=MAX_BUFFER_SIZE)


def _open(path: str, first_line: bytes = b"") -> IOStream:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)  # A Unix socket connects at once, or not at all.
        connection.connect(path)
        connection.send(first_line)
        return _stream(connection)


class _TlsListener(TLSListener):
    def __init__(self, outer: _Listener, address: str, **options: Any) -> None:
        super().__init__(address, outer.handle_comm, outer.deserialize, outer.allow_offload, **options)
        self._transport = outer.transport

    async def on_connection(self, comm: Any, handshake_overrides: Any = None) -> None:
        self._transport.on_connect(comm)
        await super().on_connection(comm, handshake_overrides)


class _Listener(BaseListener):
    prefix = PREFIX

    def __init__(
        self,
        transport: Transport,
        handle_comm: Callable[[TCP], Awaitable[None]],
        deserialize: bool,
        allow_offload: bool,
    ) -> None:
        super().__init__()
        self.transport, self.handle_comm = transport, handle_comm
        self.deserialize, self.allow_offload = deserialize, allow_offload
        self._open = contextlib.ExitStack()
        self._serving: set[asyncio.Future[None]] = set()

    @property
    def listen_address(self) -> str:
        return str(self.transport.own)

    contact_address = listen_address

    async def start(self) -> None:
        transport = self.transport
        transport.own = await self._listen_on_network() or Address(transport.own.id, _PORT)
        self._listen_at(listening_socket(*transport.own[:2]))
        if shared := transport.shared_socket(transport.own):
            with contextlib.suppress(OSError):  # The host carries these connections instead.
                _clear_leftovers(os.path.dirname(shared))
                self._listen_at(shared)

    def stop(self) -> None:
        self._open.close()

    async def _listen_on_network(self) -> Address | None:
        security, name = self.transport.security, socket.gethostname()
        if security is None:
            return None
        try:
            host = interface = socket.gethostbyname(name)
        except OSError:
            return None
        if host.startswith("127.") and name != "localhost":  # Debian's /etc/hosts says so of every machine.
            host, interface = name, "0.0.0.0"
        listener = _TlsListener(self, f"{interface}:0", **security.get_listen_args("worker"))
        await listener.start()
        self._open.callback(listener.stop)
        member = self.transport.member
        return Address(member["id"], listener.get_host_port()[1], member["network"], host)

    def _listen_at(self, path: str) -> None:
        loop, server = asyncio.get_running_loop(), self._open.enter_context(socket.socket(socket.AF_UNIX))
        _remove(path)
        server.bind(path)
        self._open.callback(_remove, path)
        server.listen(_BACKLOG)
        loop.add_reader(server, self._accept, server)
        self._open.callback(loop.remove_reader, server)

    def _accept(self, server: socket.socket) -> None:
        comm = TCP(_stream(server.accept()[0]), self.listen_address, f"{PREFIX}peer", self.deserialize)
        comm.allow_offload = self.allow_offload
        self.transport.on_connect(comm)
        self._serving.add(task := asyncio.ensure_future(self._serve(comm)))
        task.add_done_callback(self._serving.discard)

    async def _serve(self, comm: TCP) -> None:
        try:
            await self.on_connection(comm)
        except CommClosedError:
            return
        await self.handle_comm(comm)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _clear_leftovers(folder: str) -> None:
    """A worker that is killed leaves its socket, and this folder outlasts sandboxes."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    for entry in os.scandir(folder):
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(FileNotFoundError, BlockingIOError):
            probe.setblocking(False)
            try:
                if entry.stat().st_mtime < time.time() - _LEFTOVER_SECONDS:
                    probe.connect(entry.path)
            except ConnectionRefusedError:
                os.unlink(entry.path)
