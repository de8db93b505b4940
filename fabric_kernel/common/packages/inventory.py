"""The distributions of an environment, and which of them a notebook uses."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from fabric_kernel.common.packages.distribution import Distribution
from fabric_kernel.common.packages.editable import stamp
from fabric_kernel.common.packages.interpreter import list_folder, path_lines
from fabric_kernel.common.requests.packages import Package

_TOOLS = ("fabric-kernel", "ipykernel", "pip", "uv")
"""Every sandbox has its own, so these never follow a notebook."""


def distributions_in(site: str, root: str | None = None) -> Iterator[Distribution]:
    for name in sorted(list_folder(site)):
        path = os.path.join(site, name)
        if name.endswith((".dist-info", ".egg-info")):
            yield Distribution(path, root=root)
        elif name.endswith(".egg-link") and not root:
            for folder in path_lines(path)[:1]:
                infos = (entry for entry in list_folder(folder) if entry.endswith(".egg-info"))
                yield from (Distribution(os.path.join(folder, info), linked=True) for info in infos)


def entry_for(distribution: Distribution) -> Package:
    """How a distribution appears in a manifest."""
    entry = Package(name=distribution.name, version=distribution.version)
    if distribution.marks:
        entry["marks"] = distribution.marks
    if needs := distribution.required_names(everywhere=True):
        entry["needs"] = needs
    if distribution.private:
        entry["private"] = True
    if distribution.editable:
        entry["editable"] = True
    if distribution.maybe_private and distribution.pure:
        entry["digest"] = distribution.digest()
    return entry


def entry_with_requirements(distribution: Distribution) -> Package:
    return {**entry_for(distribution), "requires": distribution.requires}


class Inventory:
    """Reads a distribution again only when it has been installed anew."""

    def __init__(self, sites: list[str], layer: str | None = None) -> None:
        """`sites` come uppermost first. What is in the one called `layer` was installed by a notebook."""
        self._sites, self._layer = sites, layer
        self._read: dict[str, tuple[tuple[int, int], Distribution]] = {}

    def visible(self) -> dict[str, Distribution]:
        read, visible = {}, {}
        for site in reversed(self._sites):
            for found in distributions_in(site):
                now = stamp(found.info)
                then, known = self._read.get(found.info, (None, found))
                distribution = known if then == now else found
                if distribution.is_whole:
                    read[found.info] = (now, distribution)
                    visible[found.name] = distribution
        self._read = read
        return visible

    def in_use(self, modules: list[str]) -> list[Package]:
        """What provides those modules or was installed by the notebook, and then what those depend on."""
        visible = self.visible()
        imported = {module for module in modules if not module.startswith("_")}
        installed = self._installed_by_notebook(visible)
        providers = {name for name, distribution in visible.items() if distribution.provides(imported)}
        machinery = _closure(["ipykernel"], visible) | {"xxhash"}
        chosen = ((providers - machinery) | installed).difference(_TOOLS)
        return [
            {**entry_for(visible[name]), "installed": name in installed, "dependency": name not in chosen}
            for name in sorted(_closure(chosen, visible))
        ]

    def present(self, names: list[str]) -> list[Package]:
        """Those that are here. An editable install whose sources are gone is not."""
        found = filter(None, map(self.visible().get, names))
        return [entry_with_requirements(each) for each in found if not each.editable or each.sources()]

    def catalog(self) -> list[Package]:
        visible = self.visible()
        installed = self._installed_by_notebook(visible)
        return [
            {
                **entry_with_requirements(found),
                "installed": name in installed,
                "modules": found.modules(),
                "commands": found.commands(),
                "entry_points": found.read("entry_points.txt"),
            }
            for name, found in sorted(visible.items())
            if name not in ("fabric-kernel", "pip")
        ]

    def _installed_by_notebook(self, visible: dict[str, Distribution]) -> set[str]:
        layer = [found for found in visible.values() if found.site == self._layer]
        required = {name for found in layer for name, _ in found.required()}
        return {
            found.name
            for found in layer
            if os.path.exists(os.path.join(found.info, "REQUESTED"))
            # Such as the packages of an extra.
            or (found.name not in required and found.read("INSTALLER").strip() != "fabric")
        }


def _closure(names: Iterable[str], visible: dict[str, Distribution]) -> set[str]:
    found, waiting = set(), [(name, "") for name in names]
    while waiting:
        name, extra = wanted = waiting.pop()
        if name in visible and wanted not in found:
            found.add(wanted)
            waiting += visible[name].required(extra)
    return {name for name, _ in found}
