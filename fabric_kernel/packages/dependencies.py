"""Works out what a sandbox lacks of a notebook's packages, with their dependencies, and installs it."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet

from fabric_kernel.common.packages.distribution import canonical
from fabric_kernel.common.requests import packages as packages_requests
from fabric_kernel.packages.acquisition import Acquirer, Want, as_version
from fabric_kernel.packages.compatibility import requirements_on
from fabric_kernel.packages.entries import Entry, parse_entries
from fabric_kernel.packages.environment import Environment
from fabric_kernel.packages.sources import HostCopies, HostIndex, SandboxIndex, Source
from fabric_kernel.snapshots import Store

_MAX_DEPTH = 30
_MAX_WANTED = 1000
_NAMES_SHOWN = 3


class Outcome(NamedTuple):
    installed: list[Entry]
    notices: list[str]
    change: Any
    """What a running kernel needs to see it, in the sandbox's own words. None if nothing changed."""


class Follower:
    """For one use. `known` is all that the manifest or catalog holds: the host gives nothing else."""

    def __init__(
        self, environment: Environment, known: dict[str, Entry], store: Store | None, of_host: bool = False
    ) -> None:
        self._environment, self._known, self._store, self._of_host = environment, known, store, of_host
        self._present: dict[str, Entry] = {}
        self._looked_for: set[str] = set()
        self._chosen: dict[str, Want] = {}
        """The notebook's own packages that must change, and the dependencies that those turn out to need."""

    async def install(self, roots: list[Entry], present: dict[str, Entry], fixed: set[str]) -> Outcome:
        """`present` tells of the names in `fixed`, which no dependency may move to another version."""
        environment = self._environment
        self._present, self._looked_for = dict(present), set(fixed)
        self._chosen = {entry.name: Want(entry) for entry in roots}
        with environment.installation() as installation:
            allowed, workspace = set(self._known), environment.workspace if self._of_host else None
            own = await asyncio.to_thread(
                HostCopies, environment.platform, installation.send, allowed, workspace
            )
            sources: list[Source] = [SandboxIndex(installation)] if environment.online else []
            sources += [own, HostIndex(environment.platform, installation.send, allowed)]
            acquirer = Acquirer(installation, sources, self._present, self._store)
            wants = [*self._chosen.values(), *await self._sure_dependencies(roots)]
            for _ in range(_MAX_DEPTH):
                environment.reporter.progress(f"Installing {listing(want.entry.name for want in wants)}")
                await acquirer.acquire(wants)
                if not (wants := await self._unmet(acquirer, fixed)) or len(self._chosen) > _MAX_WANTED:
                    break
            got = {name: acquirer.got[name] for name in self._chosen if name in acquirer.got}
            new = [entry for name, entry in got.items() if entry is not self._present.get(name)]
            requested = [entry.name for entry in roots if entry.installed]
            names = [entry.name for entry in new]
            change = await installation.step("commit", names=names, requested=requested) if new else None
        return Outcome(new, await self._account(acquirer, got), change)

    async def _look_for(self, names: Iterable[str]) -> None:
        if unseen := sorted(set(names) - self._looked_for):
            self._looked_for.update(unseen)
            self._present |= parse_entries(
                await self._environment.link.call(packages_requests.present, names=unseen)
            )

    async def _sure_dependencies(self, roots: list[Entry]) -> list[Want]:
        """Those that the source knew of and the target lacks, so that one run of the installer gets all."""
        await self._look_for(self._known if len(self._known) < _MAX_WANTED else ())
        found: dict[str, Want] = {}
        waiting = [name for entry in roots for name in entry.needs]
        while waiting:
            entry = self._known.get(name := waiting.pop())
            if entry and not (name in found or name in self._chosen or name in self._present):
                found[name] = Want(entry)
                waiting += entry.needs
        return list(found.values())

    async def _unmet(self, acquirer: Acquirer, fixed: set[str]) -> list[Want]:
        """Choose what the chosen packages require, and return what must still be fetched for that."""
        wants = []
        while limits := await self._unsatisfied(acquirer, fixed):
            for name, allowed in limits.items():
                entry = self._known.get(name) or Entry(name)
                if not entry.private and not _allows(allowed, entry):
                    entry = dataclasses.replace(entry, version="", chunks=())
                want = self._chosen[name] = Want(entry, allowed)
                early = acquirer.got.get(name)
                settled = _allows(allowed, early) if early else entry.version and name in acquirer.problems
                if not settled:
                    acquirer.got.pop(name, None)
                    wants.append(want)
        return wants

    async def _unsatisfied(self, acquirer: Acquirer, fixed: set[str]) -> dict[str, SpecifierSet]:
        lines = [
            line for name in self._chosen if name in acquirer.got for line in acquirer.got[name].requires
        ]
        limits: dict[str, SpecifierSet] = {}
        for requirement in requirements_on(self._environment.platform, lines):
            if (name := canonical(requirement.name)) not in self._chosen and name not in fixed:
                limits[name] = limits.get(name, SpecifierSet()) & requirement.specifier
                if requirement.url and name not in self._known:
                    self._known = self._known | {name: Entry(name, private=True)}
        await self._look_for(limits)
        return {
            name: allowed for name, allowed in limits.items() if not _allows(allowed, self._present.get(name))
        }

    async def _account(self, acquirer: Acquirer, got: dict[str, Entry]) -> list[str]:
        notices, stand_ins = [], {}
        for name, (wanted, _) in self._chosen.items():
            if not (entry := got.get(name)):
                kept = f"{self._present[name]} is there instead" if name in self._present else ""
                reason = acquirer.problems.get(name, "it has too many dependencies")
                fix = kept or "Install it there with %pip"
                notices.append(f"{wanted} could not be installed: {reason}. {fix}.")
            elif name in acquirer.copied:
                notices.append(f"{entry} was copied, as a private package.")
            elif wanted.version and as_version(entry.version) != as_version(wanted.version):
                stand_ins[name] = [entry.version, wanted.meant or wanted.version]
                label = self._environment.platform.label
                notices.append(
                    f"{wanted} is not available for {label}, so {entry.version}, the nearest, is used."
                )
        if stand_ins:
            await self._environment.link.call(packages_requests.stand_in, versions=stand_ins)
        return notices


def _allows(limits: SpecifierSet, entry: Entry | None) -> bool:
    if entry is None:
        return False
    version = as_version(entry.version)
    return limits.contains(version, prereleases=True) if version else not limits


def listing(names: Iterable[str]) -> str:
    every = list(names)
    more = len(every) - _NAMES_SHOWN
    return ", ".join(every[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
