"""A process through a terminal, which echoes, edits and adds to what passes through it."""

from __future__ import annotations

import asyncio
import re
import shlex
from collections.abc import Sequence
from typing import Protocol

from fabric_kernel.common.wire.lines import serve_terminal
from fabric_kernel.config.target import Target
from fabric_kernel.providers.contract import Process
from fabric_kernel.providers.transports.lines import (
    HELLO,
    Lines,
    check_for_python,
    failed_start,
    python_command,
)

_START_SECONDS = 60.0
_KEPT_BYTES = 1 << 16
# A terminal cuts long lines until it is raw, so the program follows this one. Its echo lacks the whole word.
_RECEIVER = (
    'import os, tty; os.isatty(0) and tty.setraw(0); print("fabric" + "-ready", flush=True); '
    "exec(sys.stdin.buffer.readline())"
)
_READY = re.compile(rb"fabric-ready\r*\n")


class Terminal(Protocol):
    """A new terminal in which a POSIX shell has started. Only ASCII is sent."""

    async def send(self, text: bytes) -> None: ...

    async def receive(self) -> bytes:
        """The next output, or b"" once the terminal has closed."""

    async def close(self) -> None: ...


async def spawn_in_terminal(terminal: Terminal, argv: Sequence[str], target: Target) -> Process:
    """The process owns the terminal from here on, also if its start fails."""
    lines, seen = Lines(serve_terminal, argv), b""

    async def answer_to(typed: str, expected: re.Pattern[bytes]) -> re.Match[bytes]:
        nonlocal seen
        await terminal.send(f"{typed}\n".encode())
        while not (found := expected.search(seen)):
            check_for_python(seen, target)
            if not (text := await terminal.receive()):
                raise failed_start(seen, target)
            seen = seen[-_KEPT_BYTES:] + text
        seen = seen[found.end() :]
        return found

    async def receive() -> bytes:
        nonlocal seen
        text, seen = seen, b""
        return text or await terminal.receive()

    try:
        try:
            async with asyncio.timeout(_START_SECONDS):
                await answer_to(f"exec {shlex.join(python_command(_RECEIVER, target))}", _READY)
                hello = await answer_to(lines.program, HELLO)
        except TimeoutError:
            raise failed_start(seen, target) from None
    except BaseException:
        await terminal.close()
        raise
    return lines.start(hello, terminal.send, receive, terminal.close)
