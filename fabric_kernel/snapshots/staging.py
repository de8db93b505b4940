"""The host's way into a local sandbox's folder of packs, where anything may be a trap.

Chunks are copied, never moved or linked: a sandbox can keep a file open and change it later.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from fabric_kernel.agent.chunks.packs import SUFFIX, PackReader
from fabric_kernel.agent.chunks.shelf import FOLDER

_PACK = re.compile(f"[0-9a-f]{{24}}{re.escape(SUFFIX)}")


@contextlib.contextmanager
def open_staging(private: Path | None) -> Iterator[int | None]:
    """The folder's descriptor, or None where the host can't use it and the link must do."""
    descriptor = None
    if private and os.open in os.supports_dir_fd:
        with contextlib.suppress(OSError):
            descriptor = os.open(private / FOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        # A container may run as another user than the host.
        usable = descriptor is not None and os.access(".", os.R_OK | os.W_OK | os.X_OK, dir_fd=descriptor)
        yield descriptor if usable else None
    finally:
        if descriptor is not None:
            os.close(descriptor)


def staged_packs(folder: int) -> PackReader:
    """Opens nothing but regular files that lie in the folder itself."""

    def open_pack(pack: str) -> io.FileIO:
        if _PACK.fullmatch(pack):
            descriptor = os.open(
                pack, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder
            )
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                return io.FileIO(descriptor)
            os.close(descriptor)
        raise OSError("not a pack")

    return PackReader(open_pack)
