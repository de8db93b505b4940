"""Starts a command through a login shell of any kind, and skips what its start-up files print."""

from __future__ import annotations

import asyncio
import os
import re
import shlex
from collections.abc import Awaitable, Callable, Sequence

from fabric_kernel.errors import ProviderError, TransientError
from fabric_kernel.providers.contract import Process

CONNECTION_LOST = 255
"""The exit code that OpenSSH gives a command whose connection failed."""

_KEPT_BYTES = 4096
# Between single quotes, sh, zsh, fish and csh disagree only about these; `%` is special to printf.
_UNPORTABLE = re.compile(rb"['\\!%]|[^ -~]")


def printable(text: str | bytes, limit: int = 200) -> str:
    """The end of what a host said, as one line that is safe to show."""
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[-limit:]


def portable_command(script: str) -> str:
    """A line that makes any login shell run `script` in `sh`."""
    escaped = _UNPORTABLE.sub(lambda found: b"\\%03o" % found[0][0], os.fsencode(script)).decode()
    return f"""exec sh -c 'eval "$(printf "$0")"' '{escaped}'"""


def in_any_shell(argv: Sequence[str]) -> str:
    return portable_command(f"exec {shlex.join(argv)}")


async def start_in_shell(
    execute: Callable[[str], Awaitable[Process]], argv: Sequence[str], host: str, seconds: float
) -> Process:
    """Run `argv` with `execute`, and return once it has started. Its stdout holds only its own output."""
    marker = f"fabric-{os.urandom(8).hex()}"
    try:
        async with asyncio.timeout(seconds):
            process = await execute(portable_command(f"printf {marker}; exec {shlex.join(argv)}"))
            try:
                return _AfterBanner(process, await _skip_past(marker.encode(), process, host))
            except BaseException:
                await process.close()
                raise
    except TimeoutError:
        raise TransientError(
            f"{host} did not start a command within {seconds:.0f} s. Check the network, and that the "
            "shell's start-up files there wait for nothing."
        ) from None


async def _skip_past(marker: bytes, process: Process, host: str) -> bytes:
    seen = b""
    while marker not in seen:
        piece = await process.read()
        if not piece:
            said = printable(await process.read_stderr() or seen).rstrip(".")
            detail = f" ({said})" if said else ""
            if await process.wait() == CONNECTION_LOST:
                raise TransientError(
                    f"The connection to {host} failed{detail}. Check the address and network."
                )
            raise ProviderError(
                f"{host} let you in but ran no command{detail}. Use an account that has a shell and `sh`."
            )
        seen = seen[-_KEPT_BYTES:] + piece
    return seen.partition(marker)[2]


class _AfterBanner(Process):
    def __init__(self, process: Process, first_output: bytes) -> None:
        self._process, self._unread = process, first_output

    async def read(self) -> bytes:
        piece, self._unread = self._unread, b""
        return piece or await self._process.read()

    async def read_stderr(self) -> bytes:
        return await self._process.read_stderr()

    async def write(self, data: bytes) -> None:
        await self._process.write(data)

    async def wait(self) -> int:
        return await self._process.wait()

    async def close(self) -> None:
        await self._process.close()
