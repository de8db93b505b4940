"""`FABRIC_HOME`: snapshots, caches, records of live sandboxes and logs."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

OWNER_FILE = "owner"
# Every folder that Fabric keeps there. A new one must be added, or it may be shown to a sandbox.
_FOLDERS = (
    *("allowed", "empty", "files", "firecracker", "jobs", "logs", "machines", "packages", "pythons"),
    *("rescued", "sandboxes", "scratch", "services", "snapshots", "ssh", "workspaces"),
)


def fabric_home() -> Path:
    """Fabric's data folder, as a real path so that it is recognised inside a folder given to a sandbox."""
    if chosen := os.environ.get("FABRIC_HOME"):
        return Path(chosen).expanduser().resolve()
    from platformdirs import user_data_path

    return user_data_path("fabric-kernel", appauthor=False).resolve()


def private_folders(folder: Path) -> list[Path]:
    """What in `folder`, a real path, is Fabric's own data. They may not exist yet."""
    home = fabric_home()
    if home == folder:
        return [home / name for name in _FOLDERS]
    return [home] if folder in home.parents else []


def home_folder(*parts: str) -> Path:
    """A folder under `FABRIC_HOME`, made if needed. Only the user can enter the home."""
    home = fabric_home()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = home.joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file so that readers see the old content or the new, and a full disk leaves the old."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def owner_id() -> str:
    """Tags this home's sandboxes, so that teammates who share an account never collect each other's."""
    path = home_folder() / OWNER_FILE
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


def origin_of(workspace: Path) -> dict[str, Any]:
    """What a cache's JSON file holds under `origin`, so that `gc` can tell when its workspace is gone."""
    return {"folder": str(workspace), "device": workspace.stat().st_dev}


def vanished_origin(note: Path) -> Path | None:
    """The workspace that this file names, if it was deleted. One on a disk that is not mounted was not."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        origin = json.loads(note.read_bytes())["origin"]
        workspace = Path(origin["folder"])
        for folder in (workspace, *workspace.parents):
            with contextlib.suppress(FileNotFoundError):
                on_same_disk = folder.lstat().st_dev == origin["device"]
                return workspace if on_same_disk and folder != workspace else None
    return None
