"""`FABRIC_HOME`: snapshots, caches, records of live sandboxes and logs."""

from __future__ import annotations

import os
from pathlib import Path


def fabric_home() -> Path:
    if chosen := os.environ.get("FABRIC_HOME"):
        return Path(chosen).expanduser().resolve()
    from platformdirs import user_data_path

    return user_data_path("fabric-kernel", appauthor=False)


def home_folder(*parts: str) -> Path:
    """A folder under `FABRIC_HOME`, made if needed. Only the user can enter the home."""
    home = fabric_home()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = home.joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old content or the new, and a full disk leaves the old."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def owner_id() -> str:
    """Tags this home's sandboxes, so that teammates who share an account never collect each other's."""
    path = home_folder() / "owner"
    if not path.exists():
        draft = path.with_name(f".owner.{os.urandom(4).hex()}")
        draft.write_text(os.urandom(6).hex())
        try:
            os.link(draft, path)  # Unlike a rename, the first of two racing kernels wins.
        except OSError:
            if not path.exists():
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return path.read_text().strip()
