"""The `packages` service. The host decides what to install; this end looks, fetches and places.

What a plain start does not need is imported where it is used.
"""

from __future__ import annotations

import asyncio
import functools
import importlib.util
import json
import os
import shutil
import sys
import threading
import zlib
from typing import TYPE_CHECKING, Any, cast

from fabric_kernel.agent.packages.finder import OFFER_VARIABLE
from fabric_kernel.agent.packages.layer import Layer
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.packages import interpreter, retention
from fabric_kernel.common.requests import packages as packages_requests
from fabric_kernel.common.requests.packages import InterpreterFacts, Package
from fabric_kernel.common.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.packages.offer import Offer
    from fabric_kernel.agent.server import Agent
    from fabric_kernel.common.packages.installer import Installer
    from fabric_kernel.common.packages.inventory import Inventory

_PIECE = 1 << 20
_REQUIREMENTS, _STAND_INS = "requirements-1", "stand-ins-1.json"
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd")


class Service:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._interpreters: dict[str, dict[str, Any]] = {}
        self._uv: str | None = None
        self._layer: Layer
        self._layers = os.path.join(agent.layout.cache, "layers")
        self._has_had_an_offer = False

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
        return {
            "interpreters": cast("dict[str, InterpreterFacts]", self._interpreters),
            "bases": interpreter.list_folder(self._agent.layout.base),
            "uv": bool(self._uv),
            "gpu": self._has_gpu(),
            "xz": importlib.util.find_spec("_lzma") is not None,
        }

    @packages_requests.activate.handler
    async def activate(self, channel: Channel, bases: dict[str, str], defaults: dict[str, str]) -> str:
        agent, cells = self._agent, self._interpreters["cells"]
        folders = {role: os.path.join(agent.layout.base, name) for role, name in bases.items()}
        layer = Layer(agent.layout.layer, cells, folders.get("cells"))
        try:
            layer.make(self._uv)
        except OSError as error:
            raise AgentError(f"Can't write the package layer {layer.prefix}: {error.strerror}.") from error
        self._layer, agent.python = layer, layer.python
        if os.path.dirname(agent.layout.layer) == self._layers:
            retention.hold(agent.layout.layer)
            if retention.is_due(self._layers):
                threading.Thread(target=retention.trim, args=[self._layers], daemon=True).start()
        agent.env |= defaults | agent.env | layer.environment(agent.env, agent.layout)
        # The agent needs pyzmq too, but nothing that a cell could install or remove.
        if "agent" in folders:
            sys.path += {folders["agent"]}.difference(sys.path)
        elif cells["version"].startswith("{}.{}.".format(*sys.version_info)):
            sys.path += [folder for folder in layer.sites[1:] if folder not in sys.path]
        return layer.read_note(_REQUIREMENTS)

    @packages_requests.trim.handler
    async def trim(self, channel: Channel, dry_run: bool) -> int:
        return await asyncio.to_thread(retention.trim, self._layers, dry_run=dry_run)

    @packages_requests.in_use.handler
    async def in_use(self, channel: Channel, modules: list[str]) -> list[Package]:
        return self._with_meant(await asyncio.to_thread(self._inventory.in_use, modules))

    @packages_requests.catalog.handler
    async def catalog(self, channel: Channel) -> list[Package]:
        return self._with_meant(await asyncio.to_thread(self._inventory.catalog))

    @packages_requests.present.handler
    async def present(self, channel: Channel, names: list[str]) -> list[Package]:
        return self._with_meant(await asyncio.to_thread(self._inventory.present, names))

    @packages_requests.stand_in.handler
    async def stand_in(self, channel: Channel, versions: dict[str, list[str]]) -> None:
        self._layer.write_note(_STAND_INS, json.dumps(self._stand_ins() | versions))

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

    @packages_requests.pip_install.handler
    async def pip_install(
        self, channel: Channel, lines: list[str], constraints: list[str], folder: str, dependencies: bool
    ) -> str:
        from fabric_kernel.common.packages.installer import Installer, InstallError

        arguments = [] if dependencies else ["--no-deps"]
        for flag, listed in (("-r", lines), ("-c", constraints)):
            arguments += [flag, file := os.path.join(self._agent.layout.private, f"pip{flag}.txt")]
            with open(file, "w", encoding="utf-8") as output:
                output.write("\n".join(listed))
        # Not uv, which is blind to the layers beneath and would cover the machine's own builds.
        pip = Installer(self._layer.python, self._installer_env(), None, self._pip("cells"))
        try:
            await pip.install(arguments, os.path.join(self._agent.layout.workspace, folder))
        except InstallError as error:
            return str(error) or "pip failed"
        return ""

    @packages_requests.link_project.handler
    async def link_project(
        self, channel: Channel, folder: str, name: str, version: str, scripts: dict[str, str]
    ) -> None:
        from fabric_kernel.common.packages.placement import link_in_layer

        project = os.path.normpath(os.path.join(self._agent.layout.workspace, folder))
        await asyncio.to_thread(link_in_layer, project, self._layer.site, name, version, scripts)

    @packages_requests.note_requirements.handler
    async def note_requirements(self, channel: Channel, digest: str) -> None:
        self._layer.write_note(_REQUIREMENTS, digest)

    @packages_requests.offer.handler
    async def offer(self, channel: Channel) -> None:
        packages = json.loads(zlib.decompress(await channel.receive() or b""))
        if not self._has_had_an_offer:
            self._has_had_an_offer = True
            await asyncio.to_thread(self._remove_outdated_copies, packages)
        await self._offer.serve(channel, packages, await asyncio.to_thread(self._inventory.visible))

    def _remove_outdated_copies(self, offered: list[Package]) -> None:
        """An earlier sandbox may have left a copy of a private package that has since been edited."""
        from fabric_kernel.common.packages.placement import remove_from_layer

        visible = self._inventory.visible()
        outdated = [
            copy
            for package in offered
            if package.get("private") and "digest" in package and (copy := visible.get(package["name"]))
            if copy.site == self._layer.site and copy.is_copy and copy.digest() != package["digest"]
        ]
        remove_from_layer(outdated, self._layer.site)

    @functools.cached_property
    def _inventory(self) -> Inventory:
        from fabric_kernel.common.packages.inventory import Inventory

        return Inventory(self._layer.sites, self._layer.site)

    @functools.cached_property
    def _offer(self) -> Offer:
        from fabric_kernel.agent.packages.offer import Offer

        return Offer(self._agent.layout, self._layer)

    def _has_gpu(self) -> bool:
        tool = shutil.which("nvidia-smi", path=self._agent.env.get("PATH"))
        return bool(tool) or any(map(os.path.exists, _GPU_DEVICES))

    def _installer(self, base_for: str | None) -> Installer:
        from fabric_kernel.common.packages.installer import Installer

        facts = self._interpreters[role := base_for or "cells"]
        python = facts["executable"] if base_for else self._layer.python
        return Installer(
            python, self._installer_env(), self._uv, self._pip(role), prefix=facts["prefixes"][0]
        )

    def _installer_env(self) -> dict[str, str]:
        """Without the offer: a wish from an installer would wait for the installation that it is part of."""
        return {name: value for name, value in self._agent.env.items() if name != OFFER_VARIABLE}

    def _pip(self, role: str) -> list[str]:
        wheel = self._interpreters[role]["pip_wheel"]
        return [os.path.join(wheel, "pip")] if wheel else ["-m", "pip"]

    def _stand_ins(self) -> dict[str, list[str]]:
        return json.loads(self._layer.read_note(_STAND_INS) or "{}")

    def _with_meant(self, entries: list[Package]) -> list[Package]:
        stand_ins = self._stand_ins()
        for entry in entries:
            here, meant = stand_ins.get(entry["name"], (None, ""))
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
