"""What a project's folder on a machine held at its last sync, for `list` and `gc`."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.config.home import write_atomically

if TYPE_CHECKING:
    from fabric_kernel.workspace.ledger import Ledger

_FORMAT = 1
_FILE = "usage.json"


class Usage(NamedTuple):
    files: int
    bytes: int
    only_there: int
    """The number of entries that are not on the host."""
    synced_at: float


def record(ledger: Ledger, staying: list[Stamp]) -> None:
    """Blocks. `staying` holds the stamps of what does not come home."""
    stamps = [*staying, *(synced.sandbox for synced in ledger.synced.values())]
    sizes = [stamp.size for stamp in stamps if not stamp.is_folder]
    usage = Usage(len(sizes), sum(sizes), len(staying), time.time())
    with contextlib.suppress(OSError):  # On a full disk, `list` shows the earlier size.
        write_atomically(ledger.folder / _FILE, json.dumps({"format": _FORMAT, **usage._asdict()}).encode())


def at_home(ledger: Ledger, root: str) -> dict[str, Stamp]:
    """The machine's stamps of the files that the host has too, in that version or a later one. Blocks."""
    return {path: each.sandbox for path, each in ledger.synced.items() if os.path.lexists(f"{root}/{path}")}


def recall(state_folder: Path) -> Usage | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # No sync has finished.
        stored = json.loads((state_folder / _FILE).read_bytes())
        if stored.pop("format") == _FORMAT:
            return Usage(**stored)
    return None
