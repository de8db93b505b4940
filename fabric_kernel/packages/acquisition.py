"""Gets distributions to a sandbox: at the wanted version, else the nearest, and never a namesake."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterable
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from fabric_kernel.common.packages.installer import InstallError
from fabric_kernel.errors import SnapshotError
from fabric_kernel.packages.entries import Entry, public
from fabric_kernel.packages.installation import Installation
from fabric_kernel.packages.sources import HostCopies, SandboxIndex, Source
from fabric_kernel.snapshots import Store

# An installer names one missing package at a time, so after a few the next source gets its turn.
_ATTEMPTS = 4


class Want(NamedTuple):
    entry: Entry
    """Without a version, any that `limits` allows will do, from any project of that name."""
    limits: SpecifierSet = SpecifierSet()

    def requirement(self, version: str = "") -> Requirement:
        exact = as_version(version or self.entry.version)
        builds_left_out = "".join(f",{limit}" for limit in self.limits if "+" in limit.version)
        return Requirement(f"{self.entry.name}{f'=={exact}{builds_left_out}' if exact else self.limits}")


def _is_cpu_build(entry: Entry) -> bool:
    return entry.version.partition("+")[2].startswith("cpu")


def _for_a_gpu(want: Want) -> Want:
    """The same release in any build but the one for processors alone."""
    if not _is_cpu_build(want.entry):
        return want
    entry = dataclasses.replace(want.entry, version=public(want.entry.version), digest="", chunks=())
    return Want(entry, want.limits & f"!={want.entry.version}")


def as_version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def by_nearness(versions: Iterable[str], wanted: Version) -> list[str]:
    """Nearest first. Of two that are as near, the newer, since it can usually read what the older wrote."""

    def distance(version: Version) -> tuple[object, ...]:
        ours, theirs = ((*each.release, 0, 0, 0, 0)[:4] for each in (wanted, version))
        at = next((index for index in range(4) if ours[index] != theirs[index]), 3)
        older = version < wanted
        rest = [-part if older else part for part in theirs[at + 1 :]]
        return version.is_prerelease != wanted.is_prerelease, -at, abs(theirs[at] - ours[at]), older, rest

    parsed = {text: version for text in versions if (version := as_version(text))}
    return sorted(parsed, key=lambda text: (parsed[text] != wanted, distance(parsed[text])))


class Acquirer:
    def __init__(
        self,
        installation: Installation,
        sources: list[Source],
        present: dict[str, Entry],
        store: Store | None,
        *,
        gpu: bool,
    ) -> None:
        self.got: dict[str, Entry] = {}
        """What waits in the sandbox for a commit, or is the very entry in `present` if none is nearer."""
        self.copied: set[str] = set()
        self.problems: dict[str, str] = {}
        self._installation, self._sources, self._present, self._store = installation, sources, present, store
        self._gpu = gpu

    async def acquire(self, wants: list[Want]) -> None:
        """Each ends in `got` or in `problems`."""
        wants = [_for_a_gpu(want) if self._gpu else want for want in wants]
        for want in wants:
            self.got.pop(want.entry.name, None)
            self.problems.pop(want.entry.name, None)
        for source in self._sources:
            await self._together(source, wants)
        for want in self._open(wants):
            # Once a namesake has been seen, every other version on that index is one too.
            if not want.entry.private and want.entry.name not in self.problems and await self._instead(want):
                continue
            if not await self._copy(want.entry):
                self.problems.setdefault(want.entry.name, self._why_not(want.entry))

    def _open(self, wants: list[Want]) -> list[Want]:
        return [want for want in wants if want.entry.name not in self.got]

    async def _together(self, source: Source, wants: list[Want]) -> None:
        batch = [want for want in self._open(wants) if self._may_ask(source, want)]
        for _ in range(_ATTEMPTS):
            if not batch or source.unusable:
                return
            try:
                found = await source.fetch([str(want.requirement()) for want in batch])
            except InstallError as error:
                words = {
                    re.sub(r"[_.]", "-", word) for word in re.findall(r"\w[\w.-]*\w|\w", str(error).lower())
                }
                others = [want for want in batch if want.entry.name not in words]
                batch = others if len(others) < len(batch) else []
            else:
                for want in batch:
                    self._accept(want, found)
                return

    def _may_ask(self, source: Source, want: Want) -> bool:
        entry = want.entry
        if entry.private and (entry.chunks or not isinstance(source, HostCopies)):
            return False
        return source.may_have(want.requirement())

    def _accept(self, want: Want, found: dict[str, Entry]) -> bool:
        wanted = want.entry
        if not (entry := found.get(wanted.name)):
            return False
        if self._gpu and _is_cpu_build(entry):
            return False
        described = wanted.marks or wanted.digest
        if (described or wanted.private) and not (
            entry.private == wanted.private and wanted.is_same_project(entry)
        ):
            self.problems[wanted.name] = "the package of that name on the index is another project"
            return False
        self.got[wanted.name] = entry
        self.problems.pop(wanted.name, None)
        if wanted.private:
            self.copied.add(wanted.name)
        return True

    async def _instead(self, want: Want) -> bool:
        """The nearest version that has a wheel, else a build from source."""
        name, wanted = want.entry.name, as_version(want.entry.version)
        here = self._present.get(name)
        offers: dict[str, Source | None] = {}
        if wanted:
            if here and not want.entry.chunks and want.entry.is_same_project(here):
                offers[here.version] = None
            for source in self._sources:
                if source.may_have(Requirement(name)):
                    offers = dict.fromkeys(await source.versions(name, str(wanted)), source) | offers
            allowed = [text for text in by_nearness(offers, wanted) if want.limits.contains(text, True)]
            for version in allowed[:2]:
                if here and offers[version] is None:
                    self.got[name] = here
                    return True
                if await self._one(offers[version], want, version):
                    return True
        return not want.entry.digest and name not in self.problems and await self._build(want)

    async def _one(self, source: Source | None, want: Want, version: str) -> bool:
        with contextlib.suppress(InstallError):
            return bool(source and self._accept(want, await source.fetch([str(want.requirement(version))])))
        return False

    async def _build(self, want: Want) -> bool:
        for source in self._sources:
            if isinstance(source, SandboxIndex) and not source.unusable:
                with contextlib.suppress(InstallError):
                    return self._accept(want, await source.build(str(want.requirement())))
        return False

    async def _copy(self, entry: Entry) -> bool:
        if not (entry.chunks and self._store):
            return False
        try:
            self.got[entry.name] = (await self._installation.send_archive(self._store.read(entry.chunks)))[
                entry.name
            ]
        except (SnapshotError, InstallError, KeyError):
            self.problems[entry.name] = "its copy in the snapshot is damaged"
            return False
        self.problems.pop(entry.name, None)
        self.copied.add(entry.name)
        return True

    def _why_not(self, entry: Entry) -> str:
        if entry.private and entry.uncopied:
            return f"it is a private package that could not be copied ({entry.uncopied})"
        if entry.private:
            return "it is a private package" + ("" if entry.digest else " with compiled code")
        indexes = [source for source in self._sources if not isinstance(source, HostCopies)]
        if all(source.unusable for source in indexes):
            return " and ".join(dict.fromkeys(source.complaint for source in indexes))
        kind = "GPU build" if self._gpu else "version"
        return f"no package index has a {kind} of it for that Python and platform"
