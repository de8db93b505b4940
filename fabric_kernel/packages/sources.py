"""Where distributions come from: the sandbox's own installer, this computer's copies, or its downloads."""

from __future__ import annotations

import asyncio
import os
import re
import shutil
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from packaging.requirements import Requirement

from fabric_kernel.common.packages.distribution import Distribution, canonical
from fabric_kernel.common.packages.installer import Installer, InstallError
from fabric_kernel.common.packages.interpreter import bundled_pip
from fabric_kernel.common.packages.inventory import distributions_in
from fabric_kernel.packages.compatibility import fits, requirements_on, uv_flags
from fabric_kernel.packages.entries import Entry
from fabric_kernel.packages.host import host_inventory
from fabric_kernel.packages.host_python import is_planted_link, uv_program
from fabric_kernel.packages.installation import Installation
from fabric_kernel.packages.platforms import Platform

Deliver = Callable[[Sequence[Distribution]], Awaitable[dict[str, Entry]]]

_UNUSABLE = re.compile(
    r"connection broken|error sending request|request failed after|dns error|network is unreachable|"
    r"no package index is set|has no pip|no module named pip|can't run",
    re.IGNORECASE,
)
_UNTRUSTED = re.compile(r"certificate.verify.failed|invalid peer certificate", re.IGNORECASE)
_OUTAGE_SECONDS = 120
_MAX_COMPLAINT = 300


class Source(ABC):
    unusable = False
    """It has no network or no installer, so asking again would only take time."""
    complaint = ""
    """One line on its last failure."""

    _outages: dict[str, tuple[float, str]] | None = None

    def share_outages(self, outages: dict[str, tuple[float, str]]) -> None:
        """Learn from earlier installations that it can't be reached, and tell later ones."""
        self._outages = outages
        since, complaint = outages.get(type(self).__name__, (0, ""))
        if complaint and time.monotonic() - since < _OUTAGE_SECONDS:
            self.unusable, self.complaint = True, complaint

    async def fetch(self, requirements: Sequence[str], *, dependencies: bool = False) -> dict[str, Entry]:
        """Raises `InstallError` unless all can be had."""
        try:
            return await self._fetch(requirements, dependencies)
        except InstallError as error:
            self.unusable = bool(_UNUSABLE.search(str(error)))
            said = " ".join(str(error).strip().rpartition("ERROR:")[2].split())
            said = said if len(said) <= _MAX_COMPLAINT else f"…{said[-_MAX_COMPLAINT:].partition(' ')[2]}"
            self.complaint = "no package index can be reached" if self.unusable else said
            if _UNTRUSTED.search(str(error)):
                self.unusable = True
                self.complaint = "the package index's certificate is not trusted (set PIP_CERT to its file)"
            if self.unusable and self._outages is not None:
                self._outages[type(self).__name__] = (time.monotonic(), self.complaint)
            raise

    @abstractmethod
    async def _fetch(self, requirements: Sequence[str], dependencies: bool) -> dict[str, Entry]: ...

    @abstractmethod
    async def versions(self, name: str, near: str) -> list[str]:
        """Some of the versions that it has, among them the nearest."""

    def may_have(self, requirement: Requirement) -> bool:
        return not self.unusable


class SandboxIndex(Source):
    def __init__(self, installation: Installation) -> None:
        self._installation = installation

    async def _fetch(self, requirements: Sequence[str], dependencies: bool) -> dict[str, Entry]:
        return await self._installation.fetch(requirements, dependencies=dependencies)

    async def build(self, requirement: str) -> dict[str, Entry]:
        """Runs the package's own build code, in the sandbox."""
        return await self._installation.fetch([requirement], build=True)

    async def versions(self, name: str, near: str) -> list[str]:
        return [version[:100] for version in (await self._installation.versions(name, near))[:5000]]


class HostSource(Source):
    def __init__(self, platform: Platform, deliver: Deliver, allowed: set[str] | None = None) -> None:
        """It gives only names in `allowed`, to which it adds the requirements of what it gives."""
        self._platform, self._deliver_checked, self._allowed = platform, deliver, allowed

    def may_have(self, requirement: Requirement) -> bool:
        return not self.unusable and (self._allowed is None or canonical(requirement.name) in self._allowed)

    async def _deliver(self, distributions: Sequence[Distribution]) -> dict[str, Entry]:
        if self._allowed is not None:
            self._allowed.update(name for found in distributions for name in found.required_names())
        return await self._deliver_checked(distributions)


class HostIndex(HostSource):
    """Downloads wheels for the sandbox's platform. It builds nothing, and takes no URL."""

    async def _fetch(self, requirements: Sequence[str], dependencies: bool) -> dict[str, Entry]:
        prefix = tempfile.mkdtemp(prefix="fabric-wheels-")
        try:
            found = await self._installer().fetch(requirements, prefix, dependencies=dependencies)
            for distribution in found:
                if distribution.editable or not await asyncio.to_thread(fits, distribution, self._platform):
                    raise InstallError(f"{distribution.name} has no wheel for {self._platform.label}")
            return await self._deliver(found)
        finally:
            # Nobody waits for this: it can be thousands of files.
            asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, prefix, True)

    async def versions(self, name: str, near: str) -> list[str]:
        return await self._installer().versions(name, near)

    def _installer(self) -> Installer:
        # A symbolic link into uv's cache would count as a file outside the download.
        env = os.environ | {"UV_LINK_MODE": "hardlink", "UV_COMPILE_BYTECODE": "0"}
        return Installer(sys.executable, env, uv_program() or "uv", flags=uv_flags(self._platform))


class HostCopies(HostSource):
    """Repacks what this computer has installed, where that fits the sandbox's platform."""

    def __init__(
        self,
        platform: Platform,
        deliver: Deliver,
        allowed: set[str] | None = None,
        home_sites: Sequence[str] = (),
        workspace: Path | None = None,
    ) -> None:
        """Packages that may be private are given only from `home_sites`, which the notebook started with."""
        super().__init__(platform, deliver, allowed)
        self._home_sites, self._workspace = home_sites, workspace
        self._installed = host_inventory().visible()
        if home_sites:
            self._installed |= host_inventory(*home_sites).visible()

    def may_have(self, requirement: Requirement) -> bool:
        return super().may_have(requirement) and self._own(requirement) is not None

    async def versions(self, name: str, near: str) -> list[str]:
        return [own.version] if (own := self._own(Requirement(name))) else []

    async def _fetch(self, requirements: Sequence[str], dependencies: bool) -> dict[str, Entry]:
        with tempfile.TemporaryDirectory(prefix="fabric-wheels-") as scratch:
            if list(requirements) == ["pip"] and "pip" not in self._installed and (wheel := bundled_pip()):
                await asyncio.to_thread(shutil.unpack_archive, wheel, scratch, "zip")
                self._installed |= {found.name: found for found in distributions_in(scratch)}
            return await self._deliver(await asyncio.to_thread(self._gather, requirements, dependencies))

    def _gather(self, requirements: Sequence[str], dependencies: bool) -> list[Distribution]:
        chosen: dict[str, Distribution] = {}
        waiting = list(map(Requirement, requirements))
        while waiting:
            if not (own := self._own(requirement := waiting.pop())):
                raise InstallError(f"this computer has no {requirement} that fits {self._platform.label}")
            if dependencies and own.name not in chosen:
                waiting += requirements_on(self._platform, own.requires)
            chosen[own.name] = own
        return list(chosen.values())

    def _own(self, requirement: Requirement) -> Distribution | None:
        own = self._installed.get(canonical(requirement.name))
        if not own or not own.files() or not fits(own, self._platform) or not self._may_give(own):
            return None
        try:
            return own if requirement.specifier.contains(own.version, prereleases=True) else None
        except ValueError:
            return None

    def _is_linked_from_home(self, own: Distribution) -> bool:
        """`setup.py develop` keeps a project's metadata beside its code."""
        return own.editable and any(
            own.info == each.info for site in self._home_sites for each in distributions_in(site)
        )

    def _may_give(self, own: Distribution) -> bool:
        if self._workspace is None or (
            own.site not in self._home_sites and not self._is_linked_from_home(own)
        ):
            # Without `allowed`, the names are Fabric's own needs.
            return not own.maybe_private or (self._allowed is None and not own.editable)
        sources = own.sources().values() if own.editable else ()
        return not any(is_planted_link(Path(source), self._workspace) for source in sources)
