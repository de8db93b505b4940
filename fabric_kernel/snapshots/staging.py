"""The host's way into a local sandbox's folder of packs, where anything may be a trap.

A large state is not copied. On its way in, the store takes its packs over. In a handoff, packs are
lent: linked into a folder that the sandbox can only read, and named by symbolic links among its own.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import stat
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from fabric_kernel.common.chunks.addresses import fingerprint, in_parallel
from fabric_kernel.common.chunks.packs import FOLDER, SUFFIX, PackReader, PackWriter, Table
from fabric_kernel.common.chunks.transfer import Located, batches, off_loop, size_of
from fabric_kernel.snapshots.answers import expect
from fabric_kernel.snapshots.source import ChunkSource
from fabric_kernel.snapshots.writer import ChunkWriter

VERIFY_AT_ONCE = 32 << 20
_BATCH = 32 << 20
_LENDING = threading.Lock()
_PACK = re.compile(f"[0-9a-f]{{24}}{re.escape(SUFFIX)}")


@contextlib.contextmanager
def open_staging(private: Path | None) -> Iterator[Staging | None]:
    """None where the host can't use the folder, and the link must do."""
    descriptor = None
    if private and os.open in os.supports_dir_fd:
        with contextlib.suppress(OSError):
            descriptor = os.open(private / FOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if private is None or descriptor is None:
        yield None
        return
    try:
        # A container may run as another user than the host.
        usable = os.access(".", os.R_OK | os.W_OK | os.X_OK, dir_fd=descriptor)
        yield Staging(private, descriptor) if usable else None
    finally:
        os.close(descriptor)


class Staging:
    def __init__(self, private: Path, folder: int) -> None:
        self._folder = folder
        # It is beside the private folder in the sandbox too. Without it, nothing is lent.
        self._lent = private.with_name("lent")

    async def bring_in(
        self, located: list[Located], writer: ChunkWriter, advance: Callable[[int], None]
    ) -> None:
        # Hashing a large state again would take as long as saving it, and most are never read.
        is_large = size_of(located) > VERIFY_AT_ONCE

        def take_over() -> list[Located]:
            self._end_loans()
            tables = [
                table for pack, table in _by_pack(located).items() if is_large and _PACK.fullmatch(pack)
            ]
            taken = writer.take_over(self._folder, tables)
            return [item for item in located if item[0] not in taken]

        def copy(item: Located) -> None:
            chunk, location = item
            try:
                data = packs.read(location)
            except OSError:
                data = b""
            is_lent = location.pack in loans
            accept = writer.accept_unverified if is_large and not is_lent else writer.accept
            sound = len(data) == location.size and accept(chunk, data)
            if is_lent and not sound:  # The next save then writes these chunks from memory.
                with contextlib.suppress(OSError):
                    os.unlink(location.pack, dir_fd=self._folder)
            expect(sound, "data that does not match its hash")

        left, loans = await off_loop(take_over), self._loans()
        advance(size_of(located) - size_of(left))
        for batch in batches(sorted(left, key=lambda item: item[1]), _BATCH):
            with PackReader(lambda pack: self._open(pack, loans)) as packs:
                await off_loop(in_parallel, copy, batch)
            advance(size_of(batch))

    async def give_out(
        self, located: list[Located], source: ChunkSource, advance: Callable[[int], None], *, lend: bool
    ) -> None:
        """The sandbox is shown these chunks, and no byte of any other."""

        def lend_packs() -> list[Located]:
            self._end_loans()
            if not lend or size_of(located) <= VERIFY_AT_ONCE:
                return located
            lent = {pack for pack, table in _by_pack(located).items() if self._lend(source, pack, table)}
            return [item for item in located if item[1].pack not in lent]

        def copy(item: Located) -> None:
            data = source.read(*item)
            packs.add(item[0], fingerprint(data), data)

        left = await off_loop(lend_packs)
        advance(size_of(located) - size_of(left))
        with PackWriter(self._folder) as packs:
            for batch in batches(left, _BATCH):
                await off_loop(in_parallel, copy, batch)
                advance(size_of(batch))

    def _lend(self, source: ChunkSource, stored: str, shown: Table) -> bool:
        pack = os.urandom(12).hex() + SUFFIX
        try:
            if not source.holds_only(stored, shown):
                return False
            with _LENDING:
                os.link(source.path(stored), self._lent / pack)
                os.symlink(f"../../{self._lent.name}/{pack}", pack, dir_fd=self._folder)
        except OSError:
            return False
        return True

    def _loans(self) -> set[str]:
        return set(os.listdir(self._lent)) if self._lent.is_dir() else set()

    def _end_loans(self) -> None:
        """Free the packs that the sandbox has dropped."""
        with _LENDING:
            loans = self._loans()
        for pack in loans:
            try:
                os.lstat(pack, dir_fd=self._folder)
            except OSError:
                (self._lent / pack).unlink(missing_ok=True)

    def _open(self, pack: str, loans: set[str]) -> io.FileIO:
        """Opens nothing but what was lent, and regular files that lie in the folder itself."""
        if pack in loans:
            return io.FileIO(self._lent / pack)
        if _PACK.fullmatch(pack):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            descriptor = os.open(pack, flags, dir_fd=self._folder)
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                return io.FileIO(descriptor)
            os.close(descriptor)
        raise OSError("not a pack")


def _by_pack(located: list[Located]) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    for chunk, location in located:
        tables.setdefault(location.pack, {})[chunk] = location
    return tables
