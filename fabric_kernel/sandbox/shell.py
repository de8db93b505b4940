"""Runs a command in a sandbox, through its agent."""

from __future__ import annotations

import asyncio
import codecs
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from fabric_kernel.agent.commands import STDERR, STDIN
from fabric_kernel.agent.wire.channel import Channel
from fabric_kernel.errors import SandboxError
from fabric_kernel.link import Link

OnOutput = Callable[[str, bytes], None]
"""Gets "stdout" or "stderr", and the next bytes of it."""


def in_shell(command: str) -> list[str]:
    """With bash where there is one, since that is what people type."""
    return ["sh", "-c", 'command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"', "sh", command]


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
    stdin: AsyncIterator[bytes] | None = None,
) -> int:
    """Returns the exit code. Cancelling ends the command and all that it started."""
    with link.channel("exec.run", argv=list(argv), cwd=cwd, env=dict(env or {})) as channel:
        feeding = asyncio.create_task(_feed(channel, stdin))
        try:
            async for message in channel:
                on_output("stderr" if message[:1] == STDERR else "stdout", message[1:])
        finally:
            feeding.cancel()
            await asyncio.gather(feeding, return_exceptions=True)
        code = await channel.result()
    if not isinstance(code, int):
        raise SandboxError("The sandbox gave no exit code for the command.")
    return code


async def _feed(channel: Channel, stdin: AsyncIterator[bytes] | None) -> None:
    if stdin:
        async for data in stdin:
            await channel.send(STDIN + data)
    channel.finish()
