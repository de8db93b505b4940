"""The distributions of an environment, and which of them a notebook uses."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

from fabric_kernel.common.packages.distribution import Distribution
from fabric_kernel.common.packages.editable import stamp
from fabric_kernel.common.packages.interpreter import list_folder, path_lines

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


def entry_for(distribution: Distribution) -> dict[str, Any]:
    """How a distribution appears in a manifest or a catalog. docs/packages.md lists the keys."""
    entry: dict[str, Any] = {"name": distribution.name, "version": distribution.version}
    entry |= {"marks": distribution.marks, "needs": distribution.required_names(everywhere=True)}
    entry |= {"private": distribution.private, "editable": distribution.editable}
    if distribution.maybe_private and distribution.pure:
        entry["digest"] = distribution.digest()
    return {key: value for key, value in entry.items() if value}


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

    def in_use(self, modules: list[str]) -> list[dict[str, Any]]:
        """What provides those modules or was installed by the notebook, and then what those depend on."""
        visible = self.visible()
        imported = {module for module in modules if not module.startswith("_")}
        installed = self._installed_by_notebook(visible)
        providers = {name for name, distribution in visible.items() if distribution.provides(imported)}
        machinery = _closure(["ipykernel"], visible) | {"xxhash"}
        chosen = ((providers - machinery) | installed).difference(_TOOLS)
        entries = []
        for name in sorted(_closure(chosen, visible)):
            roles = {"installed": name in installed, "dependency": name not in chosen}
            entries.append(entry_for(visible[name]) | {role: True for role in roles if roles[role]})
        return entries

    def present(self, names: list[str]) -> list[dict[str, Any]]:
        """Those that are here. An editable install whose sources are gone is not."""
        found = filter(None, map(self.visible().get, names))
        return [entry_for(each) for each in found if not each.editable or each.sources()]

    def catalog(self) -> list[dict[str, Any]]:
        offered = (found for name, found in sorted(self.visible().items()) if name != "fabric-kernel")
        return [entry_for(found) | {"modules": found.modules()} for found in offered]

    def _installed_by_notebook(self, visible: dict[str, Distribution]) -> set[str]:
        layer = [found for found in visible.values() if found.site == self._layer]
        required = {name for found in layer for name in found.required_names()}
        return {
            found.name
            for found in layer
            if os.path.exists(os.path.join(found.info, "REQUESTED"))
            # Such as the packages of an extra.
            or (found.name not in required and found.read("INSTALLER").strip() != "fabric")
        }


def _closure(names: Iterable[str], visible: dict[str, Distribution]) -> set[str]:
    found, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop()) in visible and name not in found:
            found.add(name)
            waiting += visible[name].required_names()
    return found
