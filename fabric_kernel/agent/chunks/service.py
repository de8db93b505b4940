"""The `chunks` service: saved states in this sandbox, and their way to and from the host."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import types
from collections import deque
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from fabric_kernel.agent.chunks.autosaves import Autosaves
from fabric_kernel.agent.chunks.cache import Cache
from fabric_kernel.agent.chunks.kept import KeptAutosaves
from fabric_kernel.agent.chunks.memory import available_memory
from fabric_kernel.agent.chunks.shelf import Shelf
from fabric_kernel.common.chunks.addresses import is_intact
from fabric_kernel.common.chunks.packs import PackReader, PackWriter, Table
from fabric_kernel.common.chunks.transfer import off_loop, receive_chunks, send_chunks
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.requests import chunks as chunks_requests
from fabric_kernel.common.requests.chunks import Autosave, Step
from fabric_kernel.common.requests.declarations import Answer, Operation, P
from fabric_kernel.common.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent

# Up to this many bytes from interrupted saves and transfers are kept for the next attempt.
_UNFINISHED_BYTES = 4 << 30


class Service:
    """Keeps the chunks of pinned states and of autosaves, and removes the rest between requests."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._shelf = Shelf.of(agent.layout)
        self._cache = None if agent.layout.local else Cache(agent.layout.cache)
        self._pins: dict[str, list[str]] = {}
        self._latest: list[str] = []
        """The last state stays even when it is released, so that the next save writes only the change."""
        self._snapshots: deque[list[str]] = deque(maxlen=2 if agent.layout.local else 0)
        """A restore saves first, and most often wants the snapshot before. The store shares these packs."""
        self._bookkeeping = asyncio.Lock()
        self._workers = 0
        self._untidy = False
        self._spare = 0
        self._collection: asyncio.Task[None] | None = None
        self._kept = KeptAutosaves(agent.layout.data or agent.layout.cache)
        self.autosaver = Autosaves(self._operate_unheard, agent.layout, self._working, self._on_autosave)

    @chunks_requests.autosaves.handler
    async def autosaves(self, channel: Channel) -> None:
        async for news in self.autosaver.news():
            await channel.send_json(news)

    @chunks_requests.autosave_as.handler
    async def autosave_as(self, channel: Channel, step: Step) -> None:
        self.autosaver.name_present(step)

    @chunks_requests.autosave_of.handler
    async def autosave_of(self, channel: Channel, pin: str, step: str | None) -> Autosave | None:
        if autosave := await (self.autosaver.finish(step) if step else self.autosaver.finish_newest()):
            self._pins[pin] = autosave["saved"]["chunks"]
        return autosave

    @chunks_requests.recall.handler
    async def recall(self, channel: Channel, pin: str, name: str) -> Autosave | None:
        async with self._working(), self._bookkeeping:
            if autosave := await off_loop(self._kept.lend, name, self._shelf):
                self._pins[pin] = autosave["saved"]["chunks"]
        return autosave

    @chunks_requests.save_last.handler
    async def save_last(self, channel: Channel, even_if_saved: bool) -> None:
        async with self._working():
            await self.autosaver.save_last(self._save_unless_stuck, again=even_if_saved)

    @chunks_requests.save.handler
    async def save(self, channel: Channel, pin: str, names: list[str] | None) -> Any:
        async with self._working():
            saving = self._operate(channel, chunks_requests.save_variables, names=names)
            saved = await (self.autosaver.adopt(saving) if names is None else saving)
            self._pins[pin] = saved["chunks"]
            if names is None:
                self._latest, self._spare = saved["chunks"], 0
                self._snapshots.append(saved["chunks"])
        return saved

    @chunks_requests.load.handler
    async def load(self, channel: Channel, saved: dict[str, Any], replace: bool) -> Any:
        self.autosaver.forget_present()
        async with self._working():
            report = await self._operate(
                channel, chunks_requests.load_variables, saved=saved, replace=replace
            )
            if replace:
                self._latest = saved["chunks"]
        return report

    @chunks_requests.release.handler
    async def release(self, channel: Channel, pin: str) -> None:
        self._pins.pop(pin, None)
        self._untidy = True
        self._collect_if_idle()

    @chunks_requests.room.handler
    async def room(self, channel: Channel) -> int | None:
        return available_memory()

    @chunks_requests.give.handler
    async def give(self, channel: Channel, pin: str, chunks: list[str]) -> None:
        async with self._working():
            locations = await self._locate(chunks)
            if len(locations) < len(chunks):
                raise AgentError("The sandbox no longer has the saved variables. Try again.", "snapshot")
            await channel.send_json([location[:3] for location in locations.values()])
            if await channel.receive() is not None:
                with PackReader.of(self._shelf.folder) as packs:
                    await send_chunks(channel, list(locations.items()), lambda _, at: packs.read(at))
                await self._share(self._pins.get(pin, chunks))

    @chunks_requests.take.handler
    async def take(self, channel: Channel, pin: str, chunks: list[str]) -> None:
        async with self._working():
            locations = await self._locate(chunks, borrow=True)
            await channel.send_json([chunk for chunk in chunks if chunk not in locations])
            adopt = functools.partial(self._cache.adopt, self._shelf) if self._cache else None
            with PackWriter(self._shelf.folder, adopt) as packs:
                unchanged = set(chunks)
                replaced = [chunk for chunk in self._latest if chunk not in unchanged]
                keep = functools.partial(_keep, packs)
                await receive_chunks(channel, keep, self._read, replaced)
            if len(await self._locate(chunks)) < len(chunks):
                raise AgentError("Some of the variables did not reach the sandbox. Try again.", "transfer")
            self._pins[pin] = chunks
            await self._share(chunks)

    def pin(self, pin: str, chunks: list[str]) -> None:
        """Keep what an earlier agent of this sandbox saved."""
        self._pins[pin] = chunks

    async def _on_autosave(self, newest: Autosave | None, keep_as: str | None) -> None:
        """Let go of the autosaves that were dropped, and leave the newest on the machine."""
        self._untidy = True
        if newest:
            self._latest, self._spare = newest["saved"]["chunks"], 0
            async with self._bookkeeping:
                if keep_as:
                    await off_loop(self._kept.keep, keep_as, newest, self._shelf)

    async def _save_unless_stuck(self, silence: float) -> dict[str, Any]:
        lines: list[bytes] = []
        listener: Any = types.SimpleNamespace(send_nowait=lines.append)
        saving = asyncio.ensure_future(self._operate(listener, chunks_requests.save_variables, names=None))
        try:
            while not (await asyncio.wait([saving], timeout=silence))[0]:
                if not lines:
                    raise AgentError("Saving a variable did not end.")
                lines.clear()
            return saving.result()
        finally:
            saving.cancel()

    async def _operate_unheard(self, operation: str, params: dict[str, Any]) -> Any:
        """An operation that no host asked for, whose progress goes nowhere."""
        nobody = types.SimpleNamespace(send_nowait=lambda line: None)
        return await self._agent.service("kernel").operate(nobody, operation, params)

    async def _operate(
        self, channel: Channel, operation: Operation[P, Answer], /, *_: P.args, **params: P.kwargs
    ) -> Answer:
        return await self._agent.service("kernel").operate(channel, operation.name, params)

    async def _locate(self, chunks: list[str], *, borrow: bool = False) -> Table:
        def locate() -> Table:
            shelf = self._shelf
            shelf.refresh()
            if borrow and self._cache:
                self._cache.lend([chunk for chunk in chunks if chunk not in shelf.locations], shelf)
                shelf.refresh()
            return {chunk: shelf.locations[chunk] for chunk in chunks if chunk in shelf.locations}

        async with self._bookkeeping:
            return await off_loop(locate)

    def _read(self, chunk: str) -> bytes:
        return self._shelf.read(chunk) or (self._cache.read(chunk) if self._cache else b"")

    async def _share(self, chunks: list[str]) -> None:
        if self._cache:
            async with self._bookkeeping:
                await off_loop(self._cache.keep, chunks, self._shelf)

    @contextlib.asynccontextmanager
    async def _working(self) -> AsyncIterator[None]:
        self._workers += 1
        try:
            if self._collection and not self._collection.done():
                await asyncio.wait([self._collection])
            yield
        except BaseException as error:
            self._untidy = True
            self._spare = _UNFINISHED_BYTES if isinstance(error, asyncio.CancelledError) else 0
            raise
        finally:
            self._workers -= 1
            self._collect_if_idle()

    def _collect_if_idle(self) -> None:
        if self._untidy and not self._workers and (not self._collection or self._collection.done()):
            self._collection = asyncio.ensure_future(self._collect())

    async def _collect(self) -> None:
        while self._untidy:
            self._untidy = False
            pins = [self._latest, *self._snapshots, *self._pins.values(), *self.autosaver.chunk_lists()]
            with contextlib.suppress(OSError):  # On a full disk, whole packs have still been removed.
                await off_loop(self._shelf.collect, set().union(*pins), self._spare)


def _keep(packs: PackWriter, chunk: str, fingerprint: bytes, data: bytes) -> None:
    if not is_intact(data, chunk, fingerprint):
        raise AgentError("The variables were damaged on their way to the sandbox. Try again.", "transfer")
    packs.add(chunk, fingerprint, data)
