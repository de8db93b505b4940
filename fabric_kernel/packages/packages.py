"""One sandbox's packages, as the layers above see them.

`prepare` is on the way to every first cell, so all else is imported where it is used.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fabric_kernel.common.packages.pip_settings import mirrors
from fabric_kernel.common.requests import packages as packages_requests
from fabric_kernel.config.target import Target
from fabric_kernel.errors import KernelDiedError
from fabric_kernel.link import Link
from fabric_kernel.packages.environment import Environment
from fabric_kernel.packages.host import make_catalog
from fabric_kernel.packages.host_python import uv_program
from fabric_kernel.packages.layers import Layers
from fabric_kernel.packages.platforms import Platform, nonsense
from fabric_kernel.reporter import Reporter

if TYPE_CHECKING:
    from fabric_kernel.packages.catalog import Offer
    from fabric_kernel.packages.copies import Copies
    from fabric_kernel.snapshots import Store


class Packages:
    def __init__(
        self, link: Link, layers: Layers, target: Target, *, local: bool, reporter: Reporter
    ) -> None:
        self.stale: list[str] = []
        """What the last `follow` replaced that the kernel has loaded: only a new kernel would use it."""
        self._link, self._layers, self._target = link, layers, target
        self._local, self._reporter = local, reporter
        self._environment: Environment | None = None
        self._copies: Copies | None = None
        self._offer: Offer | None = None
        self._turn = asyncio.Lock()

    async def prepare(self) -> str:
        """Give cells and commands their interpreter and layers, and return its version. Harmless twice."""
        return (await self._prepared(again=True)).platform.version

    async def in_use(self, modules: list[str], store: Store) -> list[dict[str, Any]]:
        """For a manifest: what provides those modules or was installed by cells, with its dependencies."""
        from fabric_kernel.packages.copies import Copies
        from fabric_kernel.packages.entries import parse_entries

        await self._prepared()
        self._copies = self._copies or Copies(self._link, self._layers.workspace)
        tops = sorted({module.partition(".")[0] for module in modules})
        entries = parse_entries(await self._link.call(packages_requests.in_use, modules=tops))
        return [entry.to_json() for entry in await self._copies.attach(list(entries.values()), store)]

    async def follow(self, wanted: list[dict[str, Any]], store: Store) -> list[str]:
        """Install what `in_use` listed elsewhere. Returns notices of all that is not as it was there."""
        from fabric_kernel.packages.entries import parse_entries

        self.stale = []
        known = parse_entries(wanted)
        if not (roots := {name: entry for name, entry in known.items() if not entry.dependency}):
            return []
        environment = await self._prepared()
        async with self._turn:
            present = parse_entries(await self._link.call(packages_requests.present, names=list(roots)))
            if not (
                lacking := [entry for name, entry in roots.items() if not entry.is_met_by(present.get(name))]
            ):
                return []
            from fabric_kernel.packages.dependencies import Follower

            outcome = await Follower(environment, known, store).install(lacking, present, set(roots))
        if outcome.change:
            with contextlib.suppress(KernelDiedError):  # No kernel runs, and the next will see it all.
                stale = await self._link.operate(packages_requests.refresh, change=outcome.change)
                self.stale = [str(entry) for entry in outcome.installed if entry.name in stale]
        return outcome.notices

    async def catalog(self) -> dict[str, Any]:
        """Every distribution here and its modules, for `offer` in a later sandbox."""
        from fabric_kernel.packages.entries import parse_entries

        await self._prepared()
        entries = parse_entries(await self._link.call(packages_requests.catalog))
        of_host = self._layers.on_host_python and (await self._layers.host_interpreter())[0] == sys.executable
        return make_catalog([entry.to_json() for entry in entries.values()], of_host=of_host)

    def are_all_on(self, target: Target, workspace_root: Path) -> bool:
        """Whether a new sandbox there would stand on these very packages, and so needs no `offer`."""
        here = (self._target.provider, self._target.python, self._layers.workspace)
        is_alike = (target.provider, target.python, workspace_root) == here
        return is_alike and self._layers.on_host_python and self._offer is None

    async def offer(self, catalog: dict[str, Any]) -> None:
        """From now until the kernel ends, install any of these when a cell first needs it."""
        from fabric_kernel.packages.catalog import Offer

        if self._offer is None or self._offer.catalog is not catalog:
            await self.close()
            self._offer = Offer(await self._prepared(), catalog, self._turn)
        await self._offer.open()

    async def close(self) -> None:
        if offer := self._offer:
            self._offer = None
            await offer.close()

    async def _prepared(self, *, again: bool = False) -> Environment:
        if self._environment and not again:
            return self._environment
        python, uv = self._target.python, None
        if self._layers.on_host_python:
            python, uv = (await self._layers.host_interpreter())[0], uv_program()
        elif python:
            self._reporter.progress(f"Looking for Python {python}")
        found = await self._link.call(packages_requests.inspect, python=python, uv=uv)
        interpreters, bases, has_uv = found["interpreters"], found["bases"], found["uv"]
        if "cells" not in interpreters:
            raise nonsense()
        names: dict[str, str] = {}
        has_wheels = any(variable.name.endswith("_FIND_LINKS") for variable in self._target.env)
        online = self._target.network is not False or has_wheels
        for role in ("agent", "cells"):
            if role in interpreters:
                platform = Platform.of(interpreters[role])
                environment = Environment(
                    self._link, platform, self._layers.workspace, self._local, online, self._reporter
                )
                if needs := _needs(role, interpreters[role], has_uv):
                    names[role] = await self._ensure_base(environment, role, needs, bases)
        # bubblewrap hides pip's settings, which may hold logins.
        defaults = mirrors(os.environ) if self._target.provider == "bubblewrap" else {}
        await self._link.call(packages_requests.activate, bases=names, defaults=defaults)
        self._environment = environment
        return environment

    async def _ensure_base(
        self, environment: Environment, role: str, needs: list[str], there: list[Any]
    ) -> str:
        name = environment.platform.base_name(needs)
        if (self._layers.base / name).is_dir() if self._local else name in there:
            return name
        from fabric_kernel.packages import base

        self._reporter.progress(f"Installing {', '.join(needs)} for Python {environment.platform.minor}")
        if self._local:
            await base.build_here(self._layers.base, environment.platform, needs)
        else:
            with environment.installation(base_for=role) as installation:
                await base.build_there(installation, environment.platform, needs, environment.online)
        return name


def _needs(role: str, facts: dict[str, Any], has_uv: bool) -> list[str]:
    if role == "agent":
        return ["pyzmq", "xxhash"]
    has = facts["has"] if isinstance(facts.get("has"), list) else []
    can_install = has_uv or facts.get("pip_wheel")
    return [name for name in ("ipykernel", "xxhash", *([] if can_install else ["pip"])) if name not in has]
