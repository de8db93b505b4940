"""Carries saved variables between the store and one sandbox."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fabric_kernel.common.chunks.addresses import address
from fabric_kernel.common.chunks.progress import VARIABLE
from fabric_kernel.common.chunks.transfer import off_loop, receive_chunks, send_chunks, size_of
from fabric_kernel.common.requests import chunks as chunks_requests
from fabric_kernel.common.requests.chunks import Autosave
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.errors import KernelDiedError, SandboxTimeoutError, SnapshotError
from fabric_kernel.reporter import Reporter, format_duration
from fabric_kernel.snapshots import answers, shapes
from fabric_kernel.snapshots.failures import DamagedChunkError, storing
from fabric_kernel.snapshots.manifest import Manifest
from fabric_kernel.snapshots.staging import Staging, open_staging
from fabric_kernel.snapshots.store import Store
from fabric_kernel.snapshots.writer import ChunkWriter
from fabric_kernel.stopwatch import timing

if TYPE_CHECKING:
    from fabric_kernel.link import Link

Saved = dict[str, Any]
Advance = Callable[[int], None]

_MAX_SHOWN = 100_000
# Reserving may have to copy them, and a cancel waits for it.
_RESERVED_AT_ONCE = 512


class StateCarrier:
    """A state is pinned in the sandbox by `save` or `send`, until `release`. Any call may be cancelled."""

    def __init__(
        self,
        link: Link,
        store: Store,
        private: Path | None,
        reporter: Reporter,
        was_installing: Callable[[float], bool] = lambda seconds: False,
    ) -> None:
        """`private` is the host's path of a local sandbox's private folder.

        `was_installing` says whether a load may have waited for a package within the last seconds.
        """
        self._was_installing = was_installing
        self.reporter = reporter
        self._link, self._store, self._private = link, store, private
        self._own_packs: set[str] = set()
        self._shown: set[str] = set()
        """Chunks that this sandbox was given, or has shown that it has."""
        self._given: list[str] = []
        """The state that it was given last, of which the next one to come home is likely an edit."""
        self._fetching = asyncio.Lock()
        self._lends = False
        self._forerunner: tuple[Path, set[str]] | None = None

    def succeed(self, source: StateCarrier) -> None:
        """This sandbox has loaded all of that one's state, and so has run whatever code that one chose.

        If that one has ended by the next `fetch`, its packs count as this one's, and need not be copied.
        """
        if source._private:
            self._forerunner = source._private, source._own_packs

    @contextlib.asynccontextmanager
    async def lending(self, saved: Saved) -> AsyncIterator[None]:
        """Meanwhile `send` may link packs unread, so damage shows only part of the way through `load`.

        It is for a new sandbox, which has nothing to lose.
        """
        self._lends = True
        try:
            yield
        except SnapshotError:
            # The store drops what it finds damaged, and the next attempt fetches that again.
            with contextlib.suppress(SnapshotError):
                await off_loop(self._store.check, Manifest(variables=saved))
            raise
        finally:
            self._lends = False

    @timing("variables")
    async def save(self, names: list[str] | None = None) -> Saved:
        """Save variables inside the sandbox only."""
        pin = os.urandom(8).hex()
        try:
            with self._link.channel(chunks_requests.save, pin=pin, names=names) as channel:
                async for line in channel:
                    if count := answers.byte_count(line):
                        self.reporter.progress("Saving variables", count)
                saved = await channel.result()
            answers.checked(saved, shapes.SavedVariables)
        except BaseException:
            self._release_unawaited(pin)
            raise
        return {**saved, "pin": pin}

    async def autosave_of(self, step: str | None) -> Autosave | None:
        """Pin the sandbox's autosave of this step, or its newest, finishing it if need be."""
        pin = os.urandom(8).hex()
        return await self._pinned(pin, self._link.call(chunks_requests.autosave_of, pin=pin, step=step))

    async def recall(self, name: str) -> Autosave | None:
        """Pin the autosave that an earlier sandbox left on this machine."""
        pin = os.urandom(8).hex()
        return await self._pinned(pin, self._link.call(chunks_requests.recall, pin=pin, name=name))

    @timing("variables")
    async def fetch(self, saved: Saved) -> int:
        """Bring home what the store lacks, and return the new bytes."""
        async with self._fetching:  # Two at once would both bring the chunks that they share.
            return await self._fetch_missing(saved)

    async def _fetch_missing(self, saved: Saved) -> int:
        chunks, forerunner, self._forerunner = _chunks(saved), self._forerunner, None
        if forerunner and not os.path.lexists(forerunner[0]):
            self._own_packs |= forerunner[1]
        with await off_loop(self._store.writer) as writer, open_staging(self._private) as staging:
            writer.own_packs = self._own_packs
            wanted = []
            for start in range(0, len(chunks), _RESERVED_AT_ONCE):
                wanted += await off_loop(writer.reserve, chunks[start : start + _RESERVED_AT_ONCE])
            if self._private:
                # Or a sandbox could name a chunk of another snapshot, and be given it by a restore.
                wanted = list({*wanted, *set(chunks).difference(self._shown)})
            if wanted or not self._private:
                await self._fetch(saved, wanted, writer, staging)
            await off_loop(writer.flush)
        self._remember(chunks)
        return writer.bytes_new

    @timing("variables")
    async def send(self, saved: Saved) -> int:
        """Give the sandbox what it lacks, and return those bytes. It needs no kernel."""
        chunks, source = _chunks(saved), self._store.source()
        with self._link.channel(chunks_requests.take, pin=_pin(saved), chunks=chunks) as channel:
            lacking = set(answers.checked(await channel.receive_json(), list[shapes.Chunk]))
            located = await off_loop(source.locate, [chunk for chunk in chunks if chunk in lacking])
            advance = self._meter("Sending variables", size_of(located))
            with source, open_staging(self._private) as staging:
                if staging is None:
                    with answers.understood():
                        await send_chunks(channel, located, source.read, advance)
                else:
                    with storing(self._private or Path()):
                        await staging.give_out(located, source, advance, lend=self._lends)
            channel.finish()
            await channel.result()
        self._remember([chunk for chunk, _ in located])
        self._given = chunks
        return size_of(located)

    @timing("variables")
    async def load(self, saved: Saved, *, replace: bool = True, timeout: float | None) -> dict[str, Any]:
        """Load a pinned state. `timeout` is how long it may go on without progress while the link is up."""
        what, done = "the variables", 0
        try:
            with self._link.channel(chunks_requests.load, saved=saved, replace=replace) as channel:
                while (line := await self._next_line(channel, timeout)) is not None:
                    if line.startswith(VARIABLE.encode()):
                        what = repr(line[1:200].decode(errors="replace"))
                    done = answers.byte_count(line) or done
                    self.reporter.progress(f"Loading {what}", min(done, saved["bytes"]), saved["bytes"])
                report = await channel.result()
        except KernelDiedError as error:
            raise KernelDiedError(f"Loading {what} failed. {error}") from error
        except TimeoutError as error:
            waited = format_duration(timeout or 0)
            raise SandboxTimeoutError(f"Loading {what} made no progress for {waited}.") from error
        return answers.checked(report, shapes.LoadReport)

    async def release(self, saved: Saved) -> None:
        """Let the sandbox drop this state. Releasing twice is harmless."""
        await self._link.call(chunks_requests.release, pin=_pin(saved))

    async def room(self) -> int | None:
        """The bytes of memory that the sandbox can still use, if it can tell."""
        return await self._link.call(chunks_requests.room)

    async def _pinned(self, pin: str, asking: Awaitable[Autosave | None]) -> Autosave | None:
        try:
            if autosave := await asking:
                answers.checked(autosave["saved"], shapes.SavedVariables)["pin"] = pin
        except BaseException:
            self._release_unawaited(pin)
            raise
        return autosave

    def _release_unawaited(self, pin: str) -> None:
        """A request may have pinned its state just as it was cancelled."""
        if not self._link.failure:
            self._link.channel(chunks_requests.release, pin=pin)

    async def _fetch(
        self, saved: Saved, wanted: list[str], writer: ChunkWriter, staging: Staging | None
    ) -> None:
        with self._link.channel(chunks_requests.give, pin=_pin(saved), chunks=wanted) as channel:
            if staging is None:
                channel.send_nowait(b"send")
            located = answers.locations_of(wanted, await channel.receive_json())
            advance = self._meter("Fetching variables", size_of(located))
            if staging is None:
                await self._receive(channel, saved, set(wanted), writer, advance)
            else:
                await staging.bring_in(located, writer, advance)
                channel.finish()
            await channel.result()

    async def _receive(
        self, channel: Channel, saved: Saved, awaited: set[str], writer: ChunkWriter, advance: Advance
    ) -> None:
        def keep(chunk: str, _: bytes, data: bytes) -> None:
            answers.expect(chunk in awaited, "data that was not asked for")
            answers.expect(writer.accept(chunk, data), "data that does not match its hash")
            awaited.remove(chunk)

        def read(chunk: str) -> bytes:
            try:
                return source.read(*source.locate([chunk])[0])
            except DamagedChunkError:  # The store no longer has it.
                return b""

        unchanged = set(saved["chunks"])
        replaced = [chunk for chunk in self._given if chunk not in unchanged]
        with self._store.source() as source, answers.understood():
            await receive_chunks(channel, keep, read, replaced, advance)
        answers.expect(not awaited, "only some of the data")

    async def _next_line(self, channel: Channel, timeout: float | None) -> bytes | None:
        while True:
            try:
                async with asyncio.timeout(timeout):
                    return await channel.receive()
            except TimeoutError:
                if not (self._link.trouble or self._was_installing(timeout or 0)):
                    raise

    def _remember(self, chunks: list[str]) -> None:
        if len(self._shown) > _MAX_SHOWN:
            self._shown.clear()
            self._own_packs.clear()
        self._shown.update(chunks)

    def _meter(self, text: str, total: int) -> Advance:
        done = 0

        def advance(size: int) -> None:
            nonlocal done
            done += size
            self.reporter.progress(text, min(done, total), total)

        return advance


def _chunks(saved: Saved) -> list[str]:
    return list(dict.fromkeys(saved["chunks"]))


def _pin(saved: Saved) -> str:
    pin = saved.get("pin")
    return pin if isinstance(pin, str) else address(json.dumps(saved["chunks"]).encode())
