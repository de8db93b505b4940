"""Serves one sandbox's proxy. Only the host may open channels, so it keeps some waiting for connections."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import certifi

from fabric_kernel.common.requests import proxy as proxy_requests
from fabric_kernel.config.home import home_folder, write_atomically
from fabric_kernel.config.log import log
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError
from fabric_kernel.link import Link
from fabric_kernel.proxy.connection import Connection, Shared
from fabric_kernel.proxy.placeholders import Credential
from fabric_kernel.proxy.policy import Policy
from fabric_kernel.proxy.upstream import Dialer, extra_certificates
from fabric_kernel.reporter import Reporter

_WAITING = 16
_MAX_CONNECTIONS = 256
_MAX_NOTICES = 20
# Below the range from which Linux picks ports of its own.
_PORTS = range(20000, 32000)


class ProxyServer:
    def __init__(
        self,
        link: Link,
        target: Target,
        credentials: Sequence[Credential],
        root: Path,
        folder: Path,
        reporter: Reporter,
    ) -> None:
        """`root` is the workspace. `folder` is the sandbox's own on this computer, which it can't see."""
        self._link, self._reporter = link, reporter
        authority = None
        if target.secret:
            from fabric_kernel.proxy.authority import Authority

            authority = Authority(folder / "authority.pem")
        self._port, login = _address_for(root)
        policy = Policy(target, credentials)
        self._shared = Shared(policy, Dialer(policy), authority, login, self._tell_user)
        self._room = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._told: set[str] = set()

    async def listen(self, link_timeout: float) -> None:
        """Call it before the sandbox's kernel starts, which must find the proxy in its environment."""
        shared = self._shared
        # The sandbox's file of authorities replaces each client's own list, and an image may have none.
        files = extra_certificates() or ([certifi.where()] if shared.authority else [])
        certificates = [Path(path).read_text("ascii", "ignore") for path in files]
        certificates += [shared.authority.certificate] if shared.authority else []
        shared.sandbox_proxies = await self._link.call(
            proxy_requests.listen,
            port=self._port,
            login=shared.login,
            bypass=shared.policy.bypass,
            certificates="\n".join(certificates),
            patience=link_timeout * 2 / 3,  # Two of the link's heartbeats.
        )

    async def serve(self) -> None:
        """Until it is cancelled, or the link ends."""
        waiting = asyncio.Semaphore(_WAITING)
        async with asyncio.TaskGroup() as connections:
            while self._link.failure is None:
                await waiting.acquire()
                await self._room.acquire()
                connections.create_task(self._serve_one(waiting))

    async def _serve_one(self, waiting: asyncio.Semaphore) -> None:
        try:
            with self._link.channel(proxy_requests.accept) as channel:
                try:
                    first = await channel.receive()
                finally:
                    waiting.release()
                await Connection(self._shared, channel).serve(first or b"")
                async for _ in channel:
                    pass  # Leaving before the client does would drop what is still on its way there.
        except FabricError as error:
            log.debug("A proxied connection ended in the sandbox with %s", type(error).__name__)
        except Exception:
            log.exception("The proxy failed on a connection")
        finally:
            self._room.release()

    def _tell_user(self, text: str) -> None:
        if text not in self._told and len(self._told) < _MAX_NOTICES:
            self._told.add(text)
            self._reporter.notice(f"A request from the sandbox failed. {text}")


def _address_for(root: Path) -> tuple[int, str]:
    """The port and login of a workspace's sandboxes. They last, since a moved client may hold them."""
    file = home_folder("services") / "proxy-key"
    if not file.exists():
        write_atomically(file, os.urandom(32))
    digest = hashlib.blake2b(os.fsencode(root), key=file.read_bytes(), digest_size=20).digest()
    return _PORTS[int.from_bytes(digest[:4], "big") % len(_PORTS)], f"fabric:{digest[4:].hex()}"
