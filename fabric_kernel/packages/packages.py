"""One sandbox's packages, as the layers above see them."""

from __future__ import annotations

from typing import Any

from fabric_kernel.config.target import Target
from fabric_kernel.link import Link
from fabric_kernel.packages.host_python import uv_program
from fabric_kernel.packages.layers import Layers
from fabric_kernel.reporting import Reporter


class Packages:
    def __init__(
        self, link: Link, layers: Layers, target: Target, *, local: bool, reporter: Reporter
    ) -> None:
        self._link, self._layers, self._target = link, layers, target

    async def prepare(self) -> str:
        python, uv = self._target.python, None
        if self._layers.on_host_python:
            python, uv = (await self._layers.host_interpreter())[0], uv_program()
        found = await self._link.call("packages.inspect", python=python, uv=uv)
        await self._link.call("packages.activate", bases={})
        return str(found["interpreters"]["cells"]["version"])

    async def in_use(self, modules: list[str], store: Any) -> list[dict[str, Any]]:
        return []

    async def follow(self, wanted: list[dict[str, Any]], store: Any) -> list[str]:
        return []

    async def catalog(self) -> dict[str, Any]:
        return {}

    async def offer(self, catalog: dict[str, Any]) -> None:
        pass

    async def close(self) -> None:
        pass


def host_packages(modules: list[str], store: Any) -> list[dict[str, Any]]:
    return []


def host_catalog() -> dict[str, Any]:
    return {}
