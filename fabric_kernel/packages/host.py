"""This computer's own packages: for a notebook that runs here, and to hand to sandboxes."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fabric_kernel.config.folders import find_root

if TYPE_CHECKING:
    from fabric_kernel.common.packages.inventory import Inventory
    from fabric_kernel.snapshots import Store

_copies: dict[str, tuple[str, ...]] = {}


@functools.cache
def host_inventory(*sites: str) -> Inventory:
    """Of these folders, or else of this process's."""
    from fabric_kernel.common.packages.interpreter import site_folders
    from fabric_kernel.common.packages.inventory import Inventory

    return Inventory(list(sites) or site_folders())


def make_catalog(packages: Sequence[Mapping[str, Any]], home_sites: Sequence[str]) -> dict[str, Any]:
    """`home_sites` are the folders of this computer that the notebook could import from."""
    return {"home_sites": list(home_sites), "packages": list(packages)}


def host_catalog() -> dict[str, Any]:
    """As `Packages.catalog`, of this process. It blocks."""
    from fabric_kernel.common.packages.interpreter import site_folders

    return make_catalog(host_inventory().catalog(), site_folders())


def host_packages(modules: list[str], store: Store) -> list[dict[str, Any]]:
    """As `Packages.in_use`, of this process. It blocks."""
    from fabric_kernel.common.errors import AgentError
    from fabric_kernel.common.packages.archive import copy_of
    from fabric_kernel.packages.entries import parse_entries

    entries = parse_entries(host_inventory().in_use(modules))
    for name, entry in entries.items():
        if not entry.digest:
            continue
        try:
            if not ((chunks := _copies.get(entry.digest)) and store.has(chunks)):
                data = copy_of(host_inventory().visible()[name], [os.fspath(find_root(Path.cwd()))])
                chunks = _copies[entry.digest] = store_copy(data, store)
            entries[name] = dataclasses.replace(entry, chunks=chunks)
        except (AgentError, OSError) as error:
            entries[name] = dataclasses.replace(entry, uncopied=str(error)[:200])
    return [entry.to_json() for entry in entries.values()]


def store_copy(data: bytes | bytearray, store: Store) -> tuple[str, ...]:
    with store.writer() as writer:
        return tuple(writer.put(data))
