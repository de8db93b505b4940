"""What Fabric keeps on this computer, with its limits, for `gc` to show and to free."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from fabric_kernel.commands.cards import Table
from fabric_kernel.config import log
from fabric_kernel.config.home import home_folder
from fabric_kernel.reporter import format_bytes

if TYPE_CHECKING:
    from fabric_kernel.sandbox.session import HostSession

LAYER_DAYS = 90
MAX_LAYER_BYTES = 20 * 1000**3
_RECENT_DAYS = 7
_DAY = 24 * 3600


class Kept(TypedDict):
    what: str
    bytes: int
    limit: str


def measure(session: HostSession) -> list[Kept]:
    from fabric_kernel.snapshots.retention import DAYS_KEPT, MAX_AUTOSAVES, MAX_SAFETY, MAX_SAFETY_BYTES

    usage, autosave_bytes = session.store.usage(), format_bytes(session.settings.autosave_disk)
    safety = f"{MAX_SAFETY} and {format_bytes(MAX_SAFETY_BYTES)} a workspace, for {DAYS_KEPT['safety']} days"
    autosaves = f"{MAX_AUTOSAVES} and {autosave_bytes} a notebook, for {DAYS_KEPT['autosave']} days"
    layers = f"{format_bytes(MAX_LAYER_BYTES)}, and {LAYER_DAYS} days unused"
    rows = [
        ("named snapshots", usage["named"], "until you forget them"),
        ("safety snapshots", usage["safety"], safety),
        ("autosaves", usage["autosave"], autosaves),
        ("rescued files", _size_of(rescued := home_folder("rescued")), f"until you empty {rescued}"),
        ("package layers", _size_of(home_folder("packages", "layers")), layers),
        ("logs", _size_of(home_folder("logs")), format_bytes(2 * log.MAX_BYTES)),
    ]
    return [{"what": what, "bytes": size, "limit": limit} for what, size, limit in rows]


def table_of(kept: list[Kept]) -> Table:
    rows = [(each["what"], format_bytes(each["bytes"]), each["limit"]) for each in kept if each["bytes"]]
    return Table(("what", "size", "limit"), rows, "Kept")


def surplus_layers(in_use: set[str]) -> Iterator[Path]:
    """The package layers past their limits, each before its note. A sandbox's start rewrites that note."""
    room, notes = MAX_LAYER_BYTES, home_folder("packages", "layers").glob("*.json")
    for used, note in sorted(((note.stat().st_mtime, note) for note in notes), reverse=True):
        layer, days_unused = note.with_suffix(""), (time.time() - used) / _DAY
        size = _size_of(layer)
        is_surplus = days_unused > LAYER_DAYS or (size > room and days_unused > _RECENT_DAYS)
        if is_surplus and layer.name not in in_use:
            yield from filter(Path.exists, (layer, note))
        else:
            room -= size


def _size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # A sandbox is installing there.
                size += os.lstat(os.path.join(parent, name)).st_size
    return size
