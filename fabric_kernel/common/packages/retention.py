"""How long package layers are kept, on this computer and on every machine."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator

LAYER_DAYS = 90
MAX_LAYER_BYTES = 20 * 1000**3
_RECENT_DAYS = 7
_DAY = 24 * 3600
_IN_USE, _TRIMMED = "in-use", ".trimmed"


def surplus(last_used: dict[str, float], in_use: Iterable[str]) -> Iterator[str]:
    """Those of these folders that are past the limits."""
    room, spared = MAX_LAYER_BYTES, set(in_use)
    for layer in sorted(last_used, key=last_used.__getitem__, reverse=True):
        size, days_unused = size_of(layer), (time.time() - last_used[layer]) / _DAY
        is_surplus = days_unused > LAYER_DAYS or (size > room and days_unused > _RECENT_DAYS)
        if is_surplus and layer not in spared:
            yield layer
        else:
            room -= size


def size_of(folder: str | os.PathLike[str]) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # A sandbox is installing there.
                size += os.lstat(os.path.join(parent, name)).st_size
    return size


def hold(layer: str) -> None:
    """Keep a machine's layer for as long as this process lives."""
    import fcntl

    with contextlib.suppress(OSError):  # A full disk, or a file system without locks.
        descriptor = os.open(os.path.join(layer, _IN_USE), os.O_RDWR | os.O_CREAT, 0o600)
        os.utime(layer)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def is_due(layers: str) -> bool:
    """True once a day, since measuring every layer takes seconds."""
    marker = os.path.join(layers, _TRIMMED)
    with contextlib.suppress(OSError):  # On a full disk it is due each time.
        is_new = not os.path.exists(marker)
        if not is_new and time.time() - os.stat(marker).st_mtime < _DAY:
            return False
        open(marker, "w").close()
        return not is_new
    return True


def trim(layers: str, *, dry_run: bool = False) -> int:
    """Remove a machine's layers that are past the limits. Returns the bytes that stay."""
    found = [entry for entry in os.scandir(layers) if entry.is_dir()] if os.path.isdir(layers) else []
    last_used = {entry.path: entry.stat().st_mtime for entry in found}
    total, freed = size_of(layers), 0
    for layer in surplus(last_used, filter(_is_held, last_used)):
        freed += size_of(layer)
        if not dry_run:
            shutil.rmtree(layer, ignore_errors=True)
    return total - freed


def _is_held(layer: str) -> bool:
    import fcntl

    try:
        with open(os.path.join(layer, _IN_USE), "r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
