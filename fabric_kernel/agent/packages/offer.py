"""Publishes the host's catalog to the sandbox's processes, and passes their wishes on to the host."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import marshal
import os
import shlex
import shutil
import sys
from collections.abc import Collection
from typing import Any

from fabric_kernel.agent.packages.finder import CATALOG
from fabric_kernel.agent.packages.layer import Layer, launcher, offer_folder, write_file
from fabric_kernel.common.layout import Layout
from fabric_kernel.common.requests.packages import Grant, Package, Wish
from fabric_kernel.common.wire.channel import Channel

_PATIENCE = 60
"""Seconds that an import waits for a host whose connection has dropped."""


class Offer:
    """A process sends one line of JSON with names, and gets a `Grant`. Hanging up takes the wish back."""

    def __init__(self, layout: Layout, layer: Layer) -> None:
        self._layer, self._folder = layer, offer_folder(layout)
        self._address: Any = os.path.join(layout.sockets, "packages")
        self._password = b""
        self._server: asyncio.AbstractServer | None = None
        self._host: Channel | None = None
        self._number = 0
        self._grants: dict[int, asyncio.Future[Grant]] = {}

    async def serve(self, host: Channel, packages: list[Package], installed: Collection[str]) -> None:
        """The host that offered last gets the wishes. An empty message tells it that the offer stands."""
        self._server = self._server or await self._listen()
        self._host = host
        try:
            await asyncio.to_thread(self._publish, packages, installed)
            await host.send(b"")
            while grant := await host.receive_json():
                if (waiting := self._grants.get(grant["number"])) and not waiting.done():
                    waiting.set_result(grant)
        finally:
            if self._host is host:
                self._host = None
                shutil.rmtree(self._folder, ignore_errors=True)

    async def _listen(self) -> asyncio.AbstractServer:
        if sys.platform != "win32":
            return await asyncio.start_unix_server(self._ask, self._address)
        # Every user can reach a port, but only this one can read the catalog.
        server = await asyncio.start_server(self._ask, "127.0.0.1")
        self._address, self._password = server.sockets[0].getsockname(), os.urandom(16).hex().encode()
        return server

    def _publish(self, packages: list[Package], installed: Collection[str]) -> None:
        os.makedirs(commands := os.path.join(self._folder, "bin"), exist_ok=True)
        modules: dict[str, list[str]] = {}
        for package in packages:
            name = package["name"]
            for module in package.get("modules", ()):
                modules.setdefault(module, []).append(name)
            for command in () if name in installed else package.get("commands", ()):
                arguments = shlex.join(["-I", self._layer.finder, self._folder, name, command])
                write_file(os.path.join(commands, command), launcher(self._layer.python, arguments), 0o755)
        catalog: dict[str, Any] = {
            "address": self._address,
            "password": self._password,
            "modules": modules,
            "namespaces": {
                name.rsplit(".", up)[0] for name in modules for up in range(1, name.count(".") + 1)
            },
            "metadata": {package["name"]: _metadata_files(package) for package in packages},
        }
        # Every Python reads version 4 of marshal, and with no import.
        write_file(os.path.join(self._folder, CATALOG), marshal.dumps(catalog, 4))

    async def _ask(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, json.JSONDecodeError):
            line, size = await reader.readline(), len(self._password)
            if not hmac.compare_digest(line[:size], self._password):
                return
            names = json.loads(line[size:])
            if (host := self._host) and (grant := await self._wish(host, names, reader)):
                writer.write(json.dumps(grant).encode())

    async def _wish(self, host: Channel, names: list[str], asker: asyncio.StreamReader) -> Grant | None:
        number = self._number = self._number + 1
        grant = self._grants[number] = asyncio.get_running_loop().create_future()
        hung_up = asyncio.ensure_future(asker.read())
        host.send_nowait(json.dumps(Wish(number=number, names=names)).encode())
        seconds_away = 0
        try:
            while self._host is host and seconds_away < _PATIENCE and not hung_up.done():
                await asyncio.wait([grant, hung_up], timeout=1, return_when=asyncio.FIRST_COMPLETED)
                if grant.done():
                    return grant.result()
                seconds_away = 0 if host.connected else seconds_away + 1
            host.send_nowait(json.dumps(Wish(number=number, names=[])).encode())
            return None
        finally:
            hung_up.cancel()
            del self._grants[number]


def _metadata_files(package: Package) -> dict[str, str]:
    """The files of a dist-info, as far as the catalog knows them."""
    headers = ["Metadata-Version: 2.1", f"Name: {package['name']}", f"Version: {package.get('version', '')}"]
    headers += (f"Requires-Dist: {line}" for line in package.get("requires", ()))
    tops = sorted({module.partition(".")[0] for module in package.get("modules", ())})
    return {
        "METADATA": "\n".join(headers) + "\n",
        "entry_points.txt": package.get("entry_points", ""),
        "top_level.txt": "\n".join(tops),
    }
