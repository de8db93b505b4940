"""What Fabric keeps on this computer, with its limits, for `gc` to show and to free."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from fabric_kernel.commands.cards import Table
from fabric_kernel.common.packages.retention import LAYER_DAYS, MAX_LAYER_BYTES, size_of, surplus
from fabric_kernel.config import log
from fabric_kernel.config.home import home_folder
from fabric_kernel.reporter import format_bytes

if TYPE_CHECKING:
    from fabric_kernel.sandbox.session import HostSession

LAYER_LIMIT = f"{format_bytes(MAX_LAYER_BYTES)}, and {LAYER_DAYS} days unused"


class Kept(TypedDict):
    what: str
    bytes: int
    limit: str


def measure(session: HostSession) -> list[Kept]:
    from fabric_kernel.snapshots.retention import DAYS_KEPT, MAX_AUTOSAVES, MAX_SAFETY, MAX_SAFETY_BYTES

    usage, autosave_bytes = session.store.usage(), format_bytes(session.settings.autosave_disk)
    safety = f"{MAX_SAFETY} and {format_bytes(MAX_SAFETY_BYTES)} a workspace, for {DAYS_KEPT['safety']} days"
    autosaves = f"{MAX_AUTOSAVES} and {autosave_bytes} a notebook, for {DAYS_KEPT['autosave']} days"
    rows = [
        ("named snapshots", usage["named"], "until you forget them"),
        ("safety snapshots", usage["safety"], safety),
        ("autosaves", usage["autosave"], autosaves),
        ("rescued files", size_of(rescued := home_folder("rescued")), f"until you empty {rescued}"),
        ("package layers", size_of(home_folder("packages", "layers")), LAYER_LIMIT),
        ("logs", size_of(home_folder("logs")), format_bytes(2 * log.MAX_BYTES)),
    ]
    return [{"what": what, "bytes": size, "limit": limit} for what, size, limit in rows]


def table_of(kept: list[Kept]) -> Table:
    rows = [(each["what"], format_bytes(each["bytes"]), each["limit"]) for each in kept if each["bytes"]]
    return Table(("what", "size", "limit"), rows, "Kept")


def surplus_layers(in_use: set[str]) -> Iterator[Path]:
    """The package layers past their limits, each before its note. A sandbox's start rewrites that note."""
    notes = home_folder("packages", "layers").glob("*.json")
    last_used = {str(note.with_suffix("")): note.stat().st_mtime for note in notes}
    for layer in surplus(last_used, (each for each in last_used if os.path.basename(each) in in_use)):
        yield from filter(Path.exists, (Path(layer), Path(f"{layer}.json")))
