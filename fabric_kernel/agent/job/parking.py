"""Copies what a finished job left to a volume, so that its machine can end, and back on another machine."""

from __future__ import annotations

import contextlib
import copy
import glob
import json
import os
import subprocess
import tarfile
import time
import traceback
from collections.abc import Iterator
from typing import Literal

from fabric_kernel.agent.atomic import replace_text
from fabric_kernel.common.chunks.packs import FOLDER, SUFFIX
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.files.rules import DRAFT_PREFIX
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
        parked = {"format": _FORMAT, "time": time.time_ns(), "stamps": stamps}
        replace_text(stamps_path, json.dumps(parked), durable=True)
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
    before = {path: Stamp(*stamp) for path, stamp in parked["stamps"].items()}
    # A `--dir` may be on a disk that lasts, where others have worked since.
    found = _stamps_in(layout)
    newer = {path for path, now in found.items() if now.is_file and now.modified > parked["time"]}
    same = {path for path, now in found.items() if now == before.get(path) and not now.is_folder}
    with _open(folder, _PRIVATE, "r") as archive:
        archive.extractall(layout.private)
    with _open(folder, _WORKSPACE, "r") as archive:
        archive.extractall(layout.workspace, _whole_files(archive, layout.workspace, newer | same))
    return [
        (path, before[path], now)
        for path, now in _stamps_in(layout).items()
        if path in before and path not in newer
    ]


def _whole_files(archive: tarfile.TarFile, root: str, skipped: set[str]) -> Iterator[tarfile.TarInfo]:
    """Half a file under its own name would pass for someone's newer version."""
    for member in archive:
        if (path := os.path.normpath(member.name)) in skipped:
            continue
        if not member.isfile():
            yield member
            continue
        draft = copy.copy(member)
        draft.name = os.path.join(os.path.dirname(path), f"{DRAFT_PREFIX}parked")
        yield draft
        os.replace(os.path.join(root, draft.name), os.path.join(root, path))


def _stamps_in(layout: Layout) -> dict[str, Stamp]:
    return dict(walk(layout.workspace, lambda path, is_folder: True))


def _open(folder: str, name: str, mode: Literal["r", "w"]) -> tarfile.TarFile:
    archive = tarfile.TarFile(os.path.join(folder, name), mode, copybufsize=_COPY_BUFFER)
    archive.extraction_filter = lambda member, _: member  # This sandbox wrote it itself.
    return archive


def _flush(*paths: str) -> None:
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
