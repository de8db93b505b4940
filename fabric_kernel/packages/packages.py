"""One sandbox's packages, as the layers above see them.

`prepare` is on the way to every first cell, so all else is imported where it is used.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import os
import time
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
from fabric_kernel.stopwatch import timing

if TYPE_CHECKING:
    from packaging.requirements import Requirement

    from fabric_kernel.packages.copies import Copies
    from fabric_kernel.packages.dependencies import Outcome
    from fabric_kernel.packages.entries import Entry
    from fabric_kernel.packages.offer import Offer
    from fabric_kernel.snapshots import Store

_REFUSAL_SECONDS = 120
"""How long a package that could not be installed is not tried again: libraries retry imports at each call."""


class Packages:
    def __init__(
        self, link: Link, layers: Layers, target: Target, *, local: bool, reporter: Reporter
    ) -> None:
        self.stale: list[str] = []
        """What the last `follow` replaced that the kernel has loaded: only a new kernel would use it."""
        self.missing: list[str] = []
        """For each package that the last `follow` could not install: its name, the reason and the fix."""
        self._link, self._layers, self._target = link, layers, target
        self._local, self._reporter = local, reporter
        self._environment: Environment | None = None
        self._copies: Copies | None = None
        self._offer: Offer | None = None
        self._refusals: dict[str, tuple[float, str]] = {}
        self._noted_requirements = ""
        self._declared: list[Requirement] = []
        self._turn = asyncio.Lock()
        self._last_grant = -math.inf

    @timing("packages")
    async def prepare(self) -> str:
        """Give cells and commands their interpreter and layers, and return its version. Harmless twice."""
        return (await self._prepared(again=True)).platform.version

    @timing("packages")
    async def install_requirements(self, file: Path, root: Path) -> None:
        """Install what the file declares, unless the layer has it. The workspace, `root`, must be there."""
        from fabric_kernel.packages.requirements import install_requirements

        environment = await self._prepared()
        async with self._turn:
            self._declared = await install_requirements(environment, file, root, self._noted_requirements)

    @timing("packages")
    async def in_use(self, modules: list[str], store: Store) -> list[dict[str, Any]]:
        """For a manifest: what provides those modules or was installed by cells, with its dependencies."""
        await self._prepared()
        tops = sorted({module.partition(".")[0] for module in modules})
        return await self._with_copies(await self._link.call(packages_requests.in_use, modules=tops), store)

    @timing("packages")
    async def follow(self, wanted: list[dict[str, Any]], store: Store) -> list[str]:
        """Install what `in_use` listed elsewhere. Returns notices of all that is not as it was there."""
        from fabric_kernel.packages.entries import parse_entries

        self.stale, self.missing = [], []
        known = parse_entries(wanted)
        roots = [entry for entry in known.values() if not entry.dependency]
        overruled = {entry.name: said for entry in roots if (said := self._overruling(entry))}
        if not (roots := [entry for entry in roots if entry.name not in overruled]):
            return list(overruled.values())
        async with self._turn:
            if (await self._prepared()).local:  # Here asking twice is quicker than importing the installer.
                names = [entry.name for entry in roots]
                present = parse_entries(await self._link.call(packages_requests.present, names=names))
                if all(entry.is_met_by(present.get(entry.name)) for entry in roots):
                    return list(overruled.values())
            outcome = await self._install(roots, known, store)
        self.missing = list(outcome.problems.values())
        if outcome.change:
            with contextlib.suppress(KernelDiedError):  # No kernel runs, and the next will see it all.
                stale = await self._link.operate(packages_requests.refresh, change=outcome.change)
                self.stale = [str(entry) for entry in outcome.installed if entry.name in stale]
        return [*overruled.values(), *outcome.notices, *self.missing]

    @timing("packages")
    async def catalog(self) -> dict[str, Any]:
        """Every distribution here, for `offer` in a later sandbox."""
        await self._prepared()
        packages = await self._link.call(packages_requests.catalog)
        # The host may not read an isolated layer, so what cells installed there is copied while it can be.
        own = await self._with_copies([each for each in packages if each.get("installed")], self._store)
        others = [each for each in packages if not each.get("installed")]
        return make_catalog([*others, *own], await self._layers.home_sites())

    def are_all_on(self, target: Target, workspace_root: Path) -> bool:
        """Whether a new sandbox there would stand on these very packages, and so needs no `offer`."""
        here = (self._target.provider, self._target.python, self._layers.workspace)
        is_alike = (target.provider, target.python, workspace_root) == here
        return is_alike and self._layers.on_host_python and self._offer is None

    async def offer(self, catalog: dict[str, Any]) -> None:
        """Install any of these when a process first needs it. Call it again for each new kernel."""
        from fabric_kernel.packages.offer import Offer

        if self._offer is None or self._offer.catalog is not catalog:
            await self.close()
            self._offer = Offer(await self._prepared(), catalog, self._grant)
        await self._offer.open()

    def was_installing(self, seconds: float) -> bool:
        """Whether an import has had to wait for a package within this long."""
        return self._turn.locked() or time.monotonic() - self._last_grant < seconds

    async def close(self) -> None:
        if offer := self._offer:
            self._offer = None
            await offer.close()

    @functools.cached_property
    def _store(self) -> Store:
        """Holds the copies that a catalog names."""
        from fabric_kernel.snapshots import Store

        return Store()

    async def _with_copies(
        self, packages: list[packages_requests.Package], store: Store
    ) -> list[dict[str, Any]]:
        from fabric_kernel.packages.copies import Copies
        from fabric_kernel.packages.entries import parse_entries

        self._copies = self._copies or Copies(self._link, self._layers.workspace)
        entries = await self._copies.attach(list(parse_entries(packages).values()), store)
        return [entry.to_json() for entry in entries]

    def _overruling(self, entry: Entry) -> str | None:
        """The notice for a version that `--requirements` rules out."""
        if not self._declared:
            return None
        from fabric_kernel.common.packages.distribution import canonical
        from fabric_kernel.packages.acquisition import as_version

        for each in self._declared:
            version = as_version(entry.version) if canonical(each.name) == entry.name else None
            if version and not each.specifier.contains(version, prereleases=True):
                return (
                    f"The notebook had {entry}, but --requirements asks for {each.specifier}, which is used."
                )
        return None

    async def _install(
        self, roots: list[Entry], known: dict[str, Entry], store: Store | None, *, any_version: bool = False
    ) -> Outcome:
        from fabric_kernel.packages.dependencies import Follower

        offered, sites = (self._offer.known, self._offer.catalog["home_sites"]) if self._offer else ({}, ())
        follower = Follower(await self._prepared(), offered | known, store, sites)
        outcome = await follower.install(roots, any_version=any_version)
        self._refusals |= {name: (time.monotonic(), problem) for name, problem in outcome.problems.items()}
        return outcome

    async def _grant(self, entries: list[Entry]) -> tuple[packages_requests.Change | None, str]:
        """Install packages of the offer that a process waits for."""
        from fabric_kernel.packages.dependencies import listing

        change = None
        async with self._turn:
            oldest = time.monotonic() - _REFUSAL_SECONDS
            self._refusals = {name: each for name, each in self._refusals.items() if each[0] > oldest}
            if wanted := [entry for entry in entries if entry.name not in self._refusals]:
                outcome = await self._install(wanted, {}, self._store, any_version=True)
                self._last_grant = time.monotonic()
                change, names = outcome.change, {entry.name for entry in wanted}
                installed = listing(str(entry) for entry in outcome.installed if entry.name in names)
                where = f"on {self._target.label}, to match the notebook's environment"
                said = [f"Installed {installed} {where}."] if installed else []
                if said := [*said, *outcome.notices, *outcome.problems.values()]:
                    self._reporter.notice(" ".join(said))
        return change, " ".join(
            self._refusals[each.name][1] for each in entries if each.name in self._refusals
        )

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
        online = self._target.network is not False or bool(self._target.proxy) or has_wheels
        for role in ("agent", "cells"):
            if role in interpreters:
                platform = Platform.of(interpreters[role])
                environment = Environment(
                    link=self._link,
                    platform=platform,
                    workspace=self._layers.workspace,
                    local=self._local,
                    online=online,
                    gpu=found["gpu"] and not self._layers.on_host_python,
                    xz=found["xz"],
                    reporter=self._reporter,
                    outages={},
                )
                if needs := _needs(role, interpreters[role], has_uv):
                    names[role] = await self._ensure_base(environment, role, needs, bases)
        # bubblewrap hides pip's settings, which may hold logins.
        defaults = mirrors(os.environ) if self._target.provider == "bubblewrap" else {}
        self._noted_requirements = await self._link.call(
            packages_requests.activate, bases=names, defaults=defaults
        )
        self._environment = environment
        return environment

    async def _ensure_base(
        self, environment: Environment, role: str, needs: list[str], there: list[str]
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


def _needs(role: str, facts: packages_requests.InterpreterFacts, has_uv: bool) -> list[str]:
    if role == "agent":
        return ["pyzmq", "xxhash"]
    installer = [] if has_uv or facts["pip_wheel"] else ["pip"]
    return [name for name in ("ipykernel", "xxhash", *installer) if name not in facts["has"]]
