"""A process through commands that take no stdin and give their output only at their end."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from fabric_kernel.common.wire.lines import serve_pipes
from fabric_kernel.config.target import Target
from fabric_kernel.providers.contract import Process
from fabric_kernel.providers.processes import Finished
from fabric_kernel.providers.transports.lines import HELLO, Lines, failed_start, python_command

_COMMAND_SECONDS = 60.0


async def spawn_by_commands(
    run: Callable[[Sequence[str]], Awaitable[Finished]], argv: Sequence[str], target: Target
) -> Process:
    """`run` runs one command to its end, and never twice. Two may run at once, each for a few seconds.

    The process stays in the background. Each write is a command, and another waits for the next output.
    """
    lines = Lines(serve_pipes, argv)
    started = await asyncio.wait_for(run(python_command(lines.program, target)), _COMMAND_SECONDS)
    if not (hello := HELLO.search(started.stdout + b"\n")):
        raise failed_start(started.stderr, target)
    folder = hello["folder"].decode(errors="replace")

    async def shell(script: str, *arguments: str) -> bytes:
        async with asyncio.timeout(_COMMAND_SECONDS):
            finished = await run(["sh", "-c", script, "sh", folder, *arguments])
        if finished.code:
            raise ConnectionResetError
        return finished.stdout

    async def send(text: bytes) -> None:
        await shell('printf %s "$2" >"$1/in"', text.decode())

    async def receive() -> bytes:
        return await shell('cat "$1/out"') + b"\n"  # Some services trim the last line's end.

    return lines.start(hello, send, receive)
