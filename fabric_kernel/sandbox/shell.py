"""Runs a command in a sandbox, through its agent."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from fabric_kernel.common.requests import commands as commands_requests
from fabric_kernel.common.requests import kernel as kernel_requests
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.common.wire.commands import IN_SHELL, RESIZE, SIZE, STDERR, STDIN
from fabric_kernel.errors import FabricError
from fabric_kernel.link import Link
from fabric_kernel.sandbox.tasks import cancel

OnOutput = Callable[[str, bytes], Awaitable[None] | None]
"""Gets "stdout" or "stderr", and the next bytes of it. The command waits for what it returns."""
_KILL_SECONDS = 5.0


class Size(NamedTuple):
    rows: int
    columns: int


class KeptOutput:
    """The start of a command's output, so that a flood can't fill the host's memory."""

    LIMIT = 128 << 20

    def __init__(self) -> None:
        self._pieces: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._size = 0

    @property
    def truncated(self) -> bool:
        return self._size > self.LIMIT

    def make_room(self, size: int) -> bool:
        self._size += size
        return not self.truncated

    def add(self, stream: str, text: str) -> None:
        if self.make_room(len(text)):
            self._pieces[stream].append(text)

    def texts(self) -> dict[str, str]:
        return {stream: "".join(pieces) for stream, pieces in self._pieces.items()}


def in_shell(command: str) -> list[str]:
    """With bash where there is one, since that is what people type."""
    return [*IN_SHELL, command]


def as_text(on_text: Callable[[str, str], None]) -> OnOutput:
    """Decodes each stream, keeping a character whole when it arrives in two pieces."""
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

    def on_output(stream: str, data: bytes) -> None:
        if text := decoders[stream].decode(data):
            on_text(stream, text)

    return on_output


async def run_command(
    link: Link,
    argv: Sequence[str],
    on_output: OnOutput,
    *,
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
    stdin: AsyncIterator[bytes | Size] | None = None,
    terminal: Size | None = None,
) -> int:
    """Returns the exit code. Cancelling ends the command and all that it started."""
    with link.channel(
        commands_requests.run, argv=list(argv), cwd=cwd, env=dict(env or {}), terminal=terminal
    ) as channel:
        feeding = asyncio.create_task(_feed(channel, stdin))
        try:
            async for message in channel:
                if writing := on_output("stderr" if message[:1] == STDERR else "stdout", message[1:]):
                    await writing
        finally:
            await cancel(feeding)
        return await channel.result()


async def after_kill(link: Link) -> None:
    """Wait until the agent has acted on a `run_command` that was cancelled."""
    with contextlib.suppress(FabricError, TimeoutError):
        await asyncio.wait_for(link.call(kernel_requests.activity), _KILL_SECONDS)


async def _feed(channel: Channel, stdin: AsyncIterator[bytes | Size] | None) -> None:
    if stdin:
        async for data in stdin:
            await channel.send(RESIZE + SIZE.pack(*data) if isinstance(data, Size) else STDIN + data)
    channel.finish()
