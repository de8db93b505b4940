"""Works out what a sandbox lacks of a notebook's packages, with their dependencies, and installs it."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from fabric_kernel.common.packages.distribution import canonical
from fabric_kernel.common.requests import packages as packages_requests
from fabric_kernel.packages.acquisition import Acquirer, Want, as_version
from fabric_kernel.packages.compatibility import requirements_on
from fabric_kernel.packages.entries import Entry, parse_entries, public
from fabric_kernel.packages.environment import Environment
from fabric_kernel.packages.sources import HostCopies, HostIndex, SandboxIndex, Source
from fabric_kernel.snapshots import Store

_MAX_DEPTH = 30
_MAX_WANTED = 1000
_NAMES_SHOWN = 3


class Outcome(NamedTuple):
    installed: list[Entry]
    notices: list[str]
    """On what was installed, but not as it was at the source."""
    problems: dict[str, str]
    """By name, for what could not be installed: the reason and the fix."""
    change: packages_requests.Change | None


class Follower:
    """For one use. `known` is all that the manifest or catalog holds: the host gives nothing else."""

    def __init__(
        self,
        environment: Environment,
        known: dict[str, Entry],
        store: Store | None,
        home_sites: Sequence[str] = (),
    ) -> None:
        """`home_sites` are the folders of this computer that the notebook could import from at first."""
        self._environment, self._known, self._store = environment, known, store
        self._home_sites = home_sites
        self._present: dict[str, Entry] = {}
        self._looked_for: set[str] = set()
        self._fixed: set[str] = set()
        self._required: Sequence[Requirement] = ()
        self._constraints: Sequence[Requirement] = ()
        self._chosen: dict[str, Want] = {}
        """The notebook's own packages that must change, and the dependencies that those turn out to need."""

    async def install(self, roots: list[Entry], *, any_version: bool = False) -> Outcome:
        """Install those of `roots` that are not there. With `any_version`, the sandbox's own will do."""
        self._fixed = {entry.name for entry in roots}
        await self._look_for(self._with_needs(self._fixed))
        for entry in roots:
            here = self._present.get(entry.name)
            if not (here and any_version) and not entry.is_met_by(here):
                self._chosen[entry.name] = Want(entry)
        return await self._install(list(self._chosen.values()))

    async def satisfy(self, required: Sequence[Requirement], constraints: Sequence[Requirement]) -> Outcome:
        """Install what these requirements lack."""
        self._required, self._constraints = required, constraints
        names = {canonical(requirement.name) for requirement in required}
        self._known = {name: Entry(name) for name in names} | self._known
        await self._look_for(self._with_needs(names))
        return await self._install(await self._unmet({}, {}))

    async def _install(self, wants: list[Want]) -> Outcome:
        if not wants:
            return Outcome([], [], {}, None)
        environment = self._environment
        requested = [want.entry.name for want in wants if want.entry.installed]
        with environment.installation() as installation:
            allowed, platform = set(self._known), environment.platform
            own = await asyncio.to_thread(
                HostCopies, platform, installation.send, allowed, self._home_sites, environment.workspace
            )
            sources: list[Source] = [SandboxIndex(installation)] if environment.online else []
            sources += [own, HostIndex(platform, installation.send, allowed)]
            for source in sources:
                source.share_outages(environment.outages)
            acquirer = Acquirer(installation, sources, self._present, self._store, gpu=environment.gpu)
            wants += self._sure_dependencies()
            for _ in range(_MAX_DEPTH):
                environment.reporter.progress(f"Installing {listing(want.entry.name for want in wants)}")
                await acquirer.acquire(wants)
                wants = await self._unmet(acquirer.got, acquirer.problems)
                if not wants or len(self._chosen) > _MAX_WANTED:
                    break
            got = {name: acquirer.got[name] for name in self._chosen if name in acquirer.got}
            new = [entry for name, entry in got.items() if entry is not self._present.get(name)]
            change = await installation.commit([entry.name for entry in new], requested) if new else None
        return Outcome(new, *await self._account(acquirer, got), change)

    async def _look_for(self, names: Iterable[str]) -> None:
        if unseen := sorted(set(names) - self._looked_for):
            self._looked_for.update(unseen)
            self._present |= parse_entries(
                await self._environment.link.call(packages_requests.present, names=unseen)
            )

    def _with_needs(self, names: Iterable[str], *, only_absent: bool = False) -> set[str]:
        """These names, and all that they are known to need on every platform."""
        found = set(names)
        waiting = list(found)
        while waiting:
            for name in self._known.get(waiting.pop(), Entry("")).needs:
                if name not in found and not (only_absent and name in self._present):
                    found.add(name)
                    waiting.append(name)
        return found

    def _sure_dependencies(self) -> list[Want]:
        """Those that the source knew of and the target lacks, so that one run of the installer gets all."""
        same = [name for name, want in self._chosen.items() if want.entry.version]
        names = self._with_needs(same, only_absent=True) - self._chosen.keys()
        return [Want(self._known[name]) for name in sorted(names) if name in self._known]

    async def _unmet(self, got: dict[str, Entry], problems: dict[str, str]) -> list[Want]:
        """Choose what the chosen packages require, and return what must still be fetched for that."""
        wants = []
        while limits := await self._unsatisfied(got):
            for name, allowed in limits.items():
                entry = self._known.get(name) or Entry(name)
                if not entry.private and not _allows(allowed, entry):
                    entry = dataclasses.replace(entry, version="", chunks=())
                want = self._chosen[name] = Want(entry, allowed)
                early = got.get(name)
                if not (_allows(allowed, early) if early else entry.version and name in problems):
                    got.pop(name, None)
                    wants.append(want)
        return wants

    async def _unsatisfied(self, got: dict[str, Entry]) -> dict[str, SpecifierSet]:
        limits: dict[str, SpecifierSet] = {}
        for requirement in await self._requirements(got):
            if (name := canonical(requirement.name)) not in self._chosen and name not in self._fixed:
                limits[name] = limits.get(name, SpecifierSet()) & requirement.specifier
                if requirement.url and name not in self._known:
                    self._known = self._known | {name: Entry(name, private=True)}
        for constraint in self._constraints:
            if (name := canonical(constraint.name)) in limits:
                limits[name] &= constraint.specifier
        return {
            name: allowed for name, allowed in limits.items() if not _allows(allowed, self._present.get(name))
        }

    async def _requirements(self, got: dict[str, Entry]) -> list[Requirement]:
        """Of the chosen packages, and of every extra that those ask for, also of a package that is there."""
        platform = self._environment.platform
        lines = [line for name in self._chosen if name in got for line in got[name].requires]
        found: list[Requirement] = []
        new = [*self._required, *requirements_on(platform, lines)]
        seen: set[tuple[str, str]] = set()
        while new and len(seen) < _MAX_WANTED:
            found += new
            await self._look_for(canonical(each.name) for each in new)
            extras = {
                (canonical(each.name), canonical(extra)) for each in new for extra in each.extras
            } - seen
            seen |= extras
            new = [
                requirement
                for name, extra in sorted(extras)
                if (entry := (got if name in self._chosen else self._present).get(name))
                for requirement in requirements_on(platform, entry.requires, extra)
            ]
        return found

    async def _account(self, acquirer: Acquirer, got: dict[str, Entry]) -> tuple[list[str], dict[str, str]]:
        notices, problems, stand_ins = [], {}, {}
        for name, (wanted, limits) in self._chosen.items():
            if not (entry := got.get(name)):
                kept = f"{self._present[name]} is there instead" if name in self._present else ""
                reason = acquirer.problems.get(name, "it has too many dependencies")
                fix = (
                    kept
                    or "Install it there with %pip or --setup, or give --python an environment that has it"
                )
                label = str(wanted) if wanted.version else f"{name}{limits}"
                problems[name] = f"{label} could not be installed: {reason}. {fix}."
            elif name in acquirer.copied:
                notices.append(f"{entry} was copied, as a private package.")
            elif wanted.version and as_version(public(entry.version)) != as_version(public(wanted.version)):
                stand_ins[name] = [entry.version, wanted.meant or wanted.version]
                label = self._environment.platform.label
                notices.append(
                    f"{wanted} is not available for {label}, so {entry.version}, the nearest, is used."
                )
        if stand_ins:
            await self._environment.link.call(packages_requests.stand_in, versions=stand_ins)
        return notices, problems


def _allows(limits: SpecifierSet, entry: Entry | None) -> bool:
    if entry is None:
        return False
    version = as_version(entry.version)
    return limits.contains(version, prereleases=True) if version else not limits


def listing(names: Iterable[str]) -> str:
    every = list(names)
    more = len(every) - _NAMES_SHOWN
    return ", ".join(every[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
