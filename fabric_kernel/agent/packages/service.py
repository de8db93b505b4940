"""The `packages` service. The host decides what to install; this end looks, fetches and places.

What a plain start does not need is imported where it is used.
"""

from __future__ import annotations

import asyncio
import functools
import importlib.util
import os
import shutil
import sys
from typing import TYPE_CHECKING, Any

from fabric_kernel.agent.packages.layer import Layer
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.packages import interpreter
from fabric_kernel.common.requests import packages as packages_requests
from fabric_kernel.common.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.packages.requests import Requests
    from fabric_kernel.agent.server import Agent
    from fabric_kernel.common.packages.installer import Installer
    from fabric_kernel.common.packages.inventory import Inventory

_PIECE = 1 << 20


class Service:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._interpreters: dict[str, dict[str, Any]] = {}
        self._uv: str | None = None
        self._layer: Layer
        self._meant: dict[str, list[str]] = {}

    @packages_requests.inspect.handler
    async def inspect(
        self, channel: Channel, python: str | None, uv: str | None
    ) -> packages_requests.Inspection:
        if not self._interpreters:
            places = [*os.get_exec_path(self._agent.env), os.path.dirname(sys.executable)]
            places += map(os.path.expanduser, ("~/.local/bin", "~/.cargo/bin"))
            self._uv = uv or shutil.which("uv", path=os.pathsep.join(places))
            own = interpreter.describe()
            cells = await self._find(python, own) if python else own
            self._interpreters = {"cells": cells}
            if _abi(cells) != _abi(own) and not importlib.util.find_spec("zmq"):
                self._interpreters["agent"] = own
        bases = interpreter.list_folder(self._agent.layout.base)
        return {"interpreters": self._interpreters, "bases": bases, "uv": bool(self._uv)}

    @packages_requests.activate.handler
    async def activate(self, channel: Channel, bases: dict[str, str], defaults: dict[str, str]) -> None:
        agent, cells = self._agent, self._interpreters["cells"]
        folders = {role: os.path.join(agent.layout.base, name) for role, name in bases.items()}
        layer = Layer(agent.layout.layer, cells, folders.get("cells"))
        try:
            layer.make(self._uv)
        except OSError as error:
            raise AgentError(f"Can't write the package layer {layer.prefix}: {error.strerror}.") from error
        self._layer, agent.python = layer, layer.python
        agent.env |= defaults | agent.env | layer.environment(agent.env, agent.layout.workspace)
        # The agent needs pyzmq too, but nothing that a cell could install or remove.
        if "agent" in folders:
            sys.path += {folders["agent"]}.difference(sys.path)
        elif cells["version"].startswith("{}.{}.".format(*sys.version_info)):
            sys.path += [folder for folder in layer.sites[1:] if folder not in sys.path]

    @packages_requests.in_use.handler
    async def in_use(self, channel: Channel, modules: list[str]) -> list[dict[str, Any]]:
        return self._with_meant(await asyncio.to_thread(self._inventory.in_use, modules))

    @packages_requests.catalog.handler
    async def catalog(self, channel: Channel) -> list[dict[str, Any]]:
        return self._with_meant(await asyncio.to_thread(self._inventory.catalog))

    @packages_requests.present.handler
    async def present(self, channel: Channel, names: list[str]) -> list[dict[str, Any]]:
        return self._with_meant(await asyncio.to_thread(self._inventory.present, names))

    @packages_requests.stand_in.handler
    async def stand_in(self, channel: Channel, versions: dict[str, list[str]]) -> None:
        self._meant |= versions

    @packages_requests.pack.handler
    async def pack(self, channel: Channel, name: str, workspaces: list[str]) -> None:
        from fabric_kernel.common.packages.archive import copy_of

        roots = [self._agent.layout.workspace, *workspaces]
        data = await asyncio.to_thread(lambda: copy_of(self._inventory.visible()[name], roots))
        for start in range(0, len(data), _PIECE):
            await channel.send(data[start : start + _PIECE])

    @packages_requests.install.handler
    async def install(self, channel: Channel, base_for: str | None = None) -> None:
        from fabric_kernel.agent.packages.installation import Staging
        from fabric_kernel.common.packages.placement import new_scratch

        destination = self._agent.layout.base if base_for else self._layer.site
        scratch = new_scratch(destination if base_for else self._layer.prefix)
        try:
            await Staging(channel, self._installer(base_for), scratch, destination).serve()
        finally:
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)

    @packages_requests.wishes.handler
    async def wishes(self, channel: Channel) -> None:
        await self._requests.serve(channel)

    @functools.cached_property
    def _inventory(self) -> Inventory:
        from fabric_kernel.common.packages.inventory import Inventory

        return Inventory(self._layer.sites, self._layer.site)

    @functools.cached_property
    def _requests(self) -> Requests:
        from fabric_kernel.agent.packages.requests import Requests

        return Requests(self._agent.layout)

    def _installer(self, base_for: str | None) -> Installer:
        from fabric_kernel.common.packages.installer import Installer

        facts = self._interpreters[base_for or "cells"]
        pip = [os.path.join(facts["pip_wheel"], "pip")] if facts["pip_wheel"] else ["-m", "pip"]
        python = facts["executable"] if base_for else self._layer.python
        return Installer(python, self._agent.env, self._uv, pip)

    def _with_meant(self, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for entry in entries:
            here, meant = self._meant.get(entry["name"], ("", ""))
            if here == entry["version"]:
                entry["meant"] = meant
        return entries

    async def _find(self, python: str, own: dict[str, Any]) -> dict[str, Any]:
        if python == sys.executable or interpreter.satisfies(own["version"], python):
            return own
        from fabric_kernel.common.packages.pythons import find_python

        layout = self._agent.layout
        downloads = os.path.join(layout.layer if layout.local else layout.cache, "pythons")
        if "/" in python:
            python = os.path.join(self._agent.folder, os.path.expanduser(python))
        return await asyncio.to_thread(find_python, python, self._agent.env, self._uv, downloads)


def _abi(facts: dict[str, Any]) -> list[str]:
    return [facts["version"].rpartition(".")[0], facts["threads"], facts["implementation"]]
