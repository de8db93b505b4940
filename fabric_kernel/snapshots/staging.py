"""The host's way into a local sandbox's folder of packs, where anything may be a trap.

Chunks are copied, never moved or linked: a sandbox can keep a file open and change it later.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from fabric_kernel.agent.chunks.hashing import fingerprint, in_parallel
from fabric_kernel.agent.chunks.packs import SUFFIX, PackReader, PackWriter
from fabric_kernel.agent.chunks.shelf import FOLDER
from fabric_kernel.agent.chunks.transfer import Located, batches, off_loop, size_of
from fabric_kernel.snapshots.failures import expect
from fabric_kernel.snapshots.source import ChunkSource
from fabric_kernel.snapshots.writer import ChunkWriter

VERIFY_AT_ONCE = 32 << 20
_BATCH = 32 << 20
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


async def copy_in(
    located: list[Located], folder: int, writer: ChunkWriter, advance: Callable[[int], None]
) -> None:
    # Hashing a large state again would take longer than copying it, and most are never read.
    accept = writer.accept_unverified if size_of(located) > VERIFY_AT_ONCE else writer.accept

    def copy(item: Located) -> None:
        try:
            data = packs.read(item[1])
        except OSError:
            data = b""
        expect(len(data) == item[1].size and accept(item[0], data), "data that does not match its hash")

    for batch in batches(sorted(located, key=lambda item: item[1]), _BATCH):
        with _staged_packs(folder) as packs:
            await off_loop(in_parallel, copy, batch)
        advance(size_of(batch))


async def copy_out(
    located: list[Located], source: ChunkSource, folder: int, advance: Callable[[int], None]
) -> None:
    def copy(item: Located) -> None:
        data = source.read(*item)
        packs.add(item[0], fingerprint(data), data)

    with PackWriter(folder) as packs:
        for batch in batches(located, _BATCH):
            await off_loop(in_parallel, copy, batch)
            advance(size_of(batch))


def _staged_packs(folder: int) -> PackReader:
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
