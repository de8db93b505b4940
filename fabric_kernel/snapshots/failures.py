"""How the store's faults are told to the user."""

from __future__ import annotations

import contextlib
import errno
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from fabric_kernel.errors import SnapshotError
from fabric_kernel.snapshots.manifest import NewerFormatError


class DamagedChunkError(SnapshotError):
    def __init__(self) -> None:
        super().__init__("Some of the snapshot's data is missing or damaged. Use another snapshot.")


def refusal(subject: str, problem: Exception | str) -> SnapshotError:
    if isinstance(problem, NewerFormatError):
        return SnapshotError(f"{subject} was written by a newer Fabric. Upgrade fabric-kernel to open it.")
    return SnapshotError(f"{subject} is damaged: {problem}. Nothing was changed; use another snapshot.")


def is_disk_full(error: BaseException | None) -> bool:
    if isinstance(error, SnapshotError):
        return is_disk_full(error.__cause__)
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return getattr(error, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")


@contextlib.contextmanager
def storing(folder: Path) -> Iterator[None]:
    """Turns the faults of the disk under the store into `SnapshotError`."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        if is_disk_full(error):
            message = f"The disk that holds {folder} is full. Free some space, or forget a snapshot."
        elif getattr(error, "sqlite_errorname", "") in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            message = f"The index in {folder} is damaged. Delete the index.* files, and Fabric rebuilds them."
        else:
            cause = getattr(error, "strerror", None) or error
            message = f"Can't use the snapshots in {folder}: {cause}. Check the folder and its disk."
        raise SnapshotError(message) from error
