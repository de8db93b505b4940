"""The files that a folder named with `--dir` held before Fabric first came. Sync destroys none of them."""

from __future__ import annotations

from typing import Any

from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.config.settings import Settings
from fabric_kernel.workspace import limits
from fabric_kernel.workspace.feed import Pending
from fabric_kernel.workspace.ledger import Ledger

TOO_MUCH = "the folder held more than a workspace may before Fabric came"


def facts_about(listing: Pending, settings: Settings) -> dict[str, Any]:
    """For the ledger, from the first listing of the folder."""
    files = {path: stamp for path, stamp in listing.items() if stamp and not stamp.is_folder}
    newest = max((stamp.changed for stamp in files.values()), default=0)
    return {"found_until": newest, "found_too_much": not limits.fit(files, settings)}


def found_until(ledger: Ledger) -> int:
    """On the machine's clock, the last change to a file that was found there."""
    return int(ledger.facts.get("found_until", 0))


def was_found(ledger: Ledger, stamp: Stamp | None) -> bool:
    return stamp is not None and 0 < stamp.changed <= found_until(ledger)
