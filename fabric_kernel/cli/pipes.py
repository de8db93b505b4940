"""Joins a command in a sandbox to this process's pipes, or to its terminal."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from fabric_kernel.cli.console import keeping_terminal_modes, pass_on, read_stdin
from fabric_kernel.sandbox.command_sandbox import CommandSandbox
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.shell import KeptOutput, Size, as_text
from fabric_kernel.sandbox.tasks import cancel

TIMED_OUT = 124


async def through_pipes(
    sandbox: CommandSandbox,
    argv: Sequence[str],
    *,
    cwd: str | None,
    env: Mapping[str, str],
    timeout: float | None,
    collect: bool,
    with_stdin: bool,
) -> dict[str, Any]:
    """Returns the exit code and, with `collect`, the output in place of passing it on."""
    output = KeptOutput()
    on_output = as_text(output.add) if collect else pass_on
    try:
        async with asyncio.timeout(timeout) as limit:
            code = await sandbox.run_command(
                argv, on_output, cwd=cwd, env=env, stdin=read_stdin() if with_stdin else None
            )
    except TimeoutError:
        if not limit.expired():
            raise
        code = TIMED_OUT
    return {"exit_code": code, **output.texts(), "truncated": output.truncated, "timed_out": limit.expired()}


async def in_terminal(sandbox: CommandSandbox, argv: Sequence[str], env: Mapping[str, str]) -> int:
    import termios
    import tty

    env = {"TERM": os.environ.get("TERM", "xterm"), **env}
    with keeping_terminal_modes():
        if not isinstance(sandbox, LiveSandbox):
            return await _run_here(await sandbox.terminal_command(argv, env))
        async with _keys_and_sizes() as typed:
            tty.setraw(0, termios.TCSANOW)  # What was typed ahead is kept.
            return await sandbox.run_command(argv, pass_on, env=env, stdin=typed, terminal=_size())


async def _run_here(command: Sequence[str]) -> int:
    """The engine's own program sets the terminal's modes and follows its size."""
    child = await asyncio.create_subprocess_exec(*command)
    try:
        code = await child.wait()
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
    return code if code >= 0 else 128 - code


def _size() -> Size:
    columns, rows = os.get_terminal_size(0)
    return Size(rows or 24, columns or 80)


@contextlib.asynccontextmanager
async def _keys_and_sizes() -> AsyncIterator[AsyncIterator[bytes | Size]]:
    events: asyncio.Queue[bytes | Size] = asyncio.Queue()

    async def read_keys() -> None:
        async for keys in read_stdin():
            events.put_nowait(keys)

    async def each_event() -> AsyncIterator[bytes | Size]:
        while True:
            yield await events.get()

    loop, reading = asyncio.get_running_loop(), asyncio.create_task(read_keys())
    loop.add_signal_handler(signal.SIGWINCH, lambda: events.put_nowait(_size()))
    try:
        yield each_event()
    finally:
        loop.remove_signal_handler(signal.SIGWINCH)
        await cancel(reading)
