"""Facts about a workspace that outlive the kernel. Losing them costs time or precision, never a file."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from fabric_kernel.config.home import fabric_home, home_folder, origin_of, write_atomically

_FORMAT = 1


def recall(root: Path, topic: str) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Absent or damaged.
        stored = json.loads(_path(root, topic).read_bytes())
        if stored["format"] == _FORMAT:
            return dict(stored["facts"])
    return {}


def remember(root: Path, topic: str, facts: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # A full disk must not fail a cell.
        home_folder("files")
        content = {"format": _FORMAT, "origin": origin_of(root), "facts": facts}
        write_atomically(_path(root, topic), json.dumps(content).encode())


def _path(root: Path, topic: str) -> Path:
    import hashlib

    return (
        fabric_home() / "files" / f"{hashlib.sha256(os.fsencode(f'{root}//{topic}')).hexdigest()[:24]}.json"
    )
