"""Copies what a finished job left to a volume, so that its machine can end, and back on another machine."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import subprocess
import tarfile
import traceback

from fabric_kernel.common.chunks.packs import FOLDER, SUFFIX
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.files.stamps import Stamp, walk
from fabric_kernel.common.layout import Layout
from fabric_kernel.common.requests.job import Parking

_FORMAT = 1
_PRIVATE, _WORKSPACE = "private.tar", "workspace.tar"
_STAMPS = "stamps.json"
"""Written last: without it, the copy is not whole."""
_NOT_PRIVATE = ("./workspace", "./layer", "./agent.log")
_COPY_BUFFER = 1 << 20


def set_lease(parking: Parking, seconds: int) -> None:
    subprocess.run([*parking["lease_command"], str(seconds)], check=False)


def park(layout: Layout, folder: str) -> bool:
    """Returns whether all is on the volume. Blocks."""
    stamps_path = os.path.join(folder, _STAMPS)
    try:
        with contextlib.suppress(FileNotFoundError):
            os.remove(stamps_path)
        stamps = _stamps_in(layout)
        with _open(folder, _WORKSPACE, "w") as archive:
            archive.add(os.path.realpath(layout.workspace), ".")
        with _open(folder, _PRIVATE, "w") as archive:
            archive.add(layout.private, ".", filter=lambda each: None if each.name in _NOT_PRIVATE else each)
            for pack in glob.glob(os.path.join(glob.escape(layout.sockets), f"*{SUFFIX}")):
                archive.add(pack, f"./{FOLDER}/{os.path.basename(pack)}")  # It was there for a full disk.
        _flush(os.path.join(folder, _WORKSPACE), os.path.join(folder, _PRIVATE))
        with open(f"{stamps_path}.new", "w") as file:
            json.dump({"format": _FORMAT, "stamps": stamps}, file)
        _flush(file.name)
        os.replace(file.name, stamps_path)
    except OSError:
        traceback.print_exc()
        return False
    return True


def unpark(layout: Layout, folder: str) -> list[tuple[str, Stamp, Stamp]] | None:
    """Each file's stamp before and now, or None if nothing was parked. Blocks."""
    try:
        with open(os.path.join(folder, _STAMPS)) as file:
            parked = json.load(file)
    except FileNotFoundError:
        return None
    if parked["format"] > _FORMAT:
        raise AgentError("A newer Fabric ran this job. Upgrade fabric-kernel to collect it.", "usage")
    for name, destination in ((_PRIVATE, layout.private), (_WORKSPACE, layout.workspace)):
        with _open(folder, name, "r") as archive:
            archive.extraction_filter = lambda member, _: member  # This sandbox wrote it itself.
            archive.extractall(destination)
    before = parked["stamps"]
    return [(path, before[path], now) for path, now in _stamps_in(layout).items() if path in before]


def _stamps_in(layout: Layout) -> dict[str, Stamp]:
    return dict(walk(layout.workspace, lambda path, is_folder: True))


def _open(folder: str, name: str, mode: str) -> tarfile.TarFile:
    return tarfile.TarFile(os.path.join(folder, name), mode, copybufsize=_COPY_BUFFER)  # type: ignore[arg-type]


def _flush(*paths: str) -> None:
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
