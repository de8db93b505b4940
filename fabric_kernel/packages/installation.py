"""The host's end of one installation in a sandbox."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from fabric_kernel.common.packages import archive, blocks
from fabric_kernel.common.packages.distribution import Distribution
from fabric_kernel.common.packages.installer import InstallError
from fabric_kernel.common.requests.packages import Change, Package, StepAnswer
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.link.answers import checked
from fabric_kernel.packages.entries import Entry, parse_entries
from fabric_kernel.reporter import Reporter

_BLOCKS_AHEAD = 8
_READY_BLOCKS = 5
"""With fewer blocks coded and waiting, the next gets the quick coding, so that the link never idles."""
_WAIT_WORTH_USING = 0.02
"""Seconds that sending one block must take for the link to count as slower than the coding."""


class Installation:
    """What is fetched or sent waits in the sandbox, unused, until a commit names it.

    Each step raises `InstallError` for a failure after which the installation can go on.
    """

    def __init__(
        self, channel: Channel, reporter: Reporter, *, codings: tuple[bytes, bytes], workspace: str
    ) -> None:
        """`codings` are the one that is quickest to make, and the one that is smallest."""
        self._channel, self._reporter = channel, reporter
        self._codings, self._workspace = codings, workspace

    async def fetch(self, requirements: Sequence[str], **how: bool) -> dict[str, Entry]:
        """With the sandbox's own installer. `how` is as for `Installer.fetch`."""
        return parse_entries(await self._step("fetch", list[Package], requirements=list(requirements), **how))

    async def versions(self, name: str, near: str) -> list[str]:
        return await self._step("versions", list[str], name=name, near=near)

    async def commit(self, names: list[str], requested: list[str]) -> Change:
        return await self._step("commit", Change, names=names, requested=requested)

    async def commit_base(self, name: str) -> None:
        await self._step("commit_base", None, name=name)

    async def send(self, distributions: Sequence[Distribution]) -> dict[str, Entry]:
        """Send this computer's files of these distributions."""
        members = await asyncio.to_thread(list, archive.members(distributions, [self._workspace]))
        size = sum(member.size for member in members)
        return await self._stream("receive_blocks", self._encoded(blocks.cut(members)), size)

    async def send_archive(self, pieces: Iterator[bytes]) -> dict[str, Entry]:
        """Send a snapshot's copy of a distribution."""

        async def read() -> AsyncIterator[tuple[bytes, int]]:
            while piece := await asyncio.to_thread(next, pieces, b""):
                yield piece, len(piece)

        return await self._stream("receive_archive", read(), None)

    async def _encoded(self, contents: Iterator[bytes]) -> AsyncIterator[tuple[bytes, int]]:
        """Each block with its size before coding. While the link is behind, the smaller coding is used."""
        quick, small = self._codings
        loop = asyncio.get_running_loop()
        ahead: deque[tuple[asyncio.Future[bytes], int]] = deque()
        waited = 0.0  # A running mean: the link takes data in bursts.
        while content := await asyncio.to_thread(next, contents, b""):
            has_time = waited > _WAIT_WORTH_USING and sum(block.done() for block, _ in ahead) >= _READY_BLOCKS
            coding = small if has_time else quick
            ahead.append((loop.run_in_executor(None, blocks.encode, content, coding), len(content)))
            if len(ahead) > _BLOCKS_AHEAD:
                block, size = ahead.popleft()
                encoded = await block
                began = loop.time()
                yield encoded, size
                waited = (3 * waited + loop.time() - began) / 4
        for block, size in ahead:
            yield await block, size

    async def _stream(
        self, step: str, messages: AsyncIterator[tuple[bytes, int]], total: int | None
    ) -> dict[str, Entry]:
        await self._channel.send_json({"step": step})
        done = 0
        try:
            async for message, size in messages:
                await self._channel.send(message)
                done += size
                self._reporter.progress("Sending packages", min(done, total or done), total)
        except Exception:
            # End the step, so that the next one does not take this one's answer.
            await self._channel.send(b"")
            await self._channel.receive()
            raise
        await self._channel.send(b"")
        return parse_entries(await self._answer(list[Package]))

    async def _step(self, step: str, answer_type: Any, **params: Any) -> Any:
        await self._channel.send_json({"step": step, **params})
        return await self._answer(answer_type)

    async def _answer(self, answer_type: Any) -> Any:
        answer: StepAnswer = checked(await self._channel.receive_json(), StepAnswer)
        if "failure" in answer:
            raise InstallError(answer["failure"][-4000:])
        return checked(answer.get("value"), answer_type)
