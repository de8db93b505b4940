"""The `packages` service. The host decides what to install; this end looks, fetches and places."""

from __future__ import annotations

import asyncio
import importlib.util
import os
import shutil
import sys
from typing import TYPE_CHECKING, Any

from fabric_kernel.agent.errors import AgentError
from fabric_kernel.agent.packages import interpreter
from fabric_kernel.agent.packages.layer import Layer
from fabric_kernel.agent.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent


class Service:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._interpreters: dict[str, dict[str, Any]] = {}
        self._uv: str | None = None
        self._layer: Layer | None = None

    async def inspect(self, channel: Channel, python: str | None, uv: str | None) -> dict[str, Any]:
        """Describes the interpreter for `cells`, and the `agent`'s too if that needs a base of its own."""
        if not self._interpreters:
            places = [*os.get_exec_path(self._agent.env), os.path.dirname(sys.executable)]
            places += map(os.path.expanduser, ("~/.local/bin", "~/.cargo/bin"))
            self._uv = uv or shutil.which("uv", path=os.pathsep.join(places))
            own = interpreter.describe()
            cells = await self._find(python, own) if python else own
            self._interpreters = {"cells": cells}
            if _abi(cells) != _abi(own) and not importlib.util.find_spec("zmq"):
                self._interpreters["agent"] = own
        return {"interpreters": self._interpreters, "bases": interpreter.list_folder(self._agent.layout.base)}

    async def activate(self, channel: Channel, bases: dict[str, str]) -> None:
        """Make the writable layer over the base named for `cells`, and have cells and commands use it."""
        agent, cells = self._agent, self._interpreters["cells"]
        folders = {role: os.path.join(agent.layout.base, name) for role, name in bases.items()}
        layer = Layer(agent.layout.layer, cells, folders.get("cells"))
        try:
            layer.make(self._uv)
        except OSError as error:
            raise AgentError(f"Can't write the package layer {layer.prefix}: {error.strerror}.") from error
        self._layer, agent.python = layer, layer.python
        agent.env.update(layer.environment(agent.env))
        # The agent needs pyzmq too, but nothing that a cell could install or remove.
        if "agent" in folders:
            sys.path += {folders["agent"]}.difference(sys.path)
        elif cells["version"].startswith("{}.{}.".format(*sys.version_info)):
            sys.path += [folder for folder in layer.sites[1:] if folder not in sys.path]

    async def _find(self, python: str, own: dict[str, Any]) -> dict[str, Any]:
        if python == sys.executable or f"{own['version']}.".startswith(f"{python}."):
            return own
        from fabric_kernel.agent.packages.finding import find_python

        layout = self._agent.layout
        downloads = os.path.join(layout.layer if layout.local else layout.cache, "pythons")
        if "/" in python:
            python = os.path.join(self._agent.folder, os.path.expanduser(python))
        return await asyncio.to_thread(find_python, python, self._agent.env, self._uv, downloads)


def _abi(facts: dict[str, Any]) -> list[str]:
    return [facts["version"].rpartition(".")[0], facts["threads"], facts["implementation"]]
