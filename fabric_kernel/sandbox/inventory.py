"""What is running: the sandboxes on record, and machines of ours that have no record."""

from __future__ import annotations

import time
from typing import Any

from fabric_kernel.sandbox.records import Record


def describe_record(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        "provider": record.target.provider,
        "target": record.target.label,
        "name": record.target.name,
        "status": "stray" if record.is_stray else record.status,
        "kept": record.kept,
        "owner": record.owner if record.owner_lives else None,
        "workspace": record.workspace,
        "age_seconds": round(time.time() - record.created, 1),
        "ends_in_seconds": record.until and round(record.until - time.time(), 1),
    }
