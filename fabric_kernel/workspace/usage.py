"""How much a project's folder on a machine held at its last sync, so that `list` need not ask there."""

from __future__ import annotations

import contextlib
import json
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
    path: str
    """Of the folder, on the machine."""
    files: int
    bytes: int
    only_there: int
    """The number of entries that are not on the host."""
    synced_at: float


def record(ledger: Ledger, staying: list[Stamp], path: str) -> None:
    """Blocks. `staying` holds the stamps of what does not come home."""
    stamps = [*staying, *(synced.sandbox for synced in ledger.synced.values())]
    sizes = [stamp.size for stamp in stamps if not stamp.is_folder]
    usage = Usage(path, len(sizes), sum(sizes), len(staying), time.time())
    with contextlib.suppress(OSError):  # On a full disk, `list` shows the earlier size.
        write_atomically(ledger.folder / _FILE, json.dumps({"format": _FORMAT, **usage._asdict()}).encode())


def recall(state_folder: Path) -> Usage | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # No sync has finished.
        stored = json.loads((state_folder / _FILE).read_bytes())
        if stored.pop("format") == _FORMAT:
            return Usage(**stored)
    return None
