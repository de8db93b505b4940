"""The `commands` service: runs a command in the environment that cells have."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fabric_kernel.agent import descriptors
from fabric_kernel.agent.files.removal_log import RemovalLog
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.processes import adopt_orphans, kill_tree
from fabric_kernel.common.requests import commands as commands_requests
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.common.wire.commands import IN_SHELL, RESIZE, SIZE, STDERR, STDOUT

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent


class Service:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    @commands_requests.run.handler
    async def run(
        self,
        channel: Channel,
        argv: list[str],
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> int:
        folder = os.path.join(self._agent.folder, cwd or "")
        if not os.path.isdir(folder):
            raise AgentError(f"There is no folder '{cwd}' in the sandbox.", "not-found")
        removals = RemovalLog(self._agent.layout) if self._agent.layout.may_be_purged else None
        if removals:
            removals.note_named_in(" ".join(argv), folder)
        env = {**self._agent.env, **(env or {})}
        command, how = _how_to_start(argv, env, bool(terminal))
        stdin, outputs, theirs = _open_terminal(terminal) if terminal else _open_pipes()
        try:
            child = subprocess.Popen(
                command,
                stdin=theirs[0],
                stdout=theirs[1],
                stderr=theirs[2],
                cwd=folder,
                env=env,
                **how,
            )
        except OSError as error:
            for descriptor in (stdin, *outputs.values()):
                os.close(descriptor)
            raise AgentError(f"Can't run {argv[0]} in the sandbox: {error.strerror}.", "not-found") from error
        finally:
            for descriptor in set(theirs):
                os.close(descriptor)
        try:
            return await _converse(channel, child, stdin, outputs)
        finally:
            if removals:
                removals.note_program_ended()

    @commands_requests.record_figures.handler
    async def record_figures(self, channel: Channel, env: dict[str, str]) -> dict[str, str]:
        backend = os.path.join(os.path.dirname(__file__), "kernel", "python_path")
        path = env.get("PYTHONPATH") or self._agent.env.get("PYTHONPATH")
        return {
            "MPLBACKEND": "module://fabric_charts",
            **env,
            "PYTHONPATH": os.pathsep.join(filter(None, (path, backend))),
            "FABRIC_CHARTS": os.path.join(self._agent.layout.private, f"figures-{os.urandom(8).hex()}"),
        }

    @commands_requests.take_figures.handler
    async def take_figures(self, channel: Channel, file: str) -> None:
        with contextlib.suppress(FileNotFoundError), open(file, "rb") as figures:  # It may have drawn none.
            os.unlink(file)
            for line in figures:
                await channel.send(line)


def _how_to_start(
    argv: list[str], env: dict[str, str], in_terminal: bool
) -> tuple[list[str] | str, dict[str, Any]]:
    if sys.platform != "win32":
        return argv, {
            "start_new_session": True,
            "preexec_fn": _take_terminal if in_terminal else adopt_orphans,
        }
    if in_terminal:
        raise AgentError("A sandbox on Windows has no terminal. Give one command, or use SSH.", "usage")
    if argv[:-1] == IN_SHELL:
        return argv[-1], {"shell": True}
    if argv[:2] == ["sh", "-c"] and argv[3:4] == ["python"]:  # The script of that name only finds a Python.
        argv = ["python", "-u", "-c", *argv[4:]]
    # Windows would look along the agent's own PATH.
    return [shutil.which(argv[0], path=env["PATH"]) or argv[0], *argv[1:]], {}


def _open_pipes() -> tuple[int, dict[bytes, int], list[int]]:
    (their_in, stdin), (stdout, their_out), (stderr, their_err) = os.pipe(), os.pipe(), os.pipe()
    return stdin, {STDOUT: stdout, STDERR: stderr}, [their_in, their_out, their_err]


def _open_terminal(size: tuple[int, int]) -> tuple[int, dict[bytes, int], list[int]]:
    ours, theirs = os.openpty()
    _resize(ours, SIZE.pack(*size))
    return os.dup(ours), {STDOUT: ours}, [theirs] * 3


def _take_terminal() -> None:
    import fcntl
    import termios

    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _resize(terminal: int, size: bytes) -> None:
    import fcntl
    import termios

    fcntl.ioctl(terminal, termios.TIOCSWINSZ, size + bytes(4))


async def _converse(
    channel: Channel, child: subprocess.Popen[bytes], stdin: int, outputs: dict[bytes, int]
) -> int:
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[int] = loop.create_future()
    threading.Thread(
        target=lambda: loop.call_soon_threadsafe(ended.set_result, child.wait()), daemon=True
    ).start()
    stdin = descriptors.writable(stdin)
    outputs = {tag: descriptors.readable(pipe) for tag, pipe in outputs.items()}
    jobs = [_feed(channel, stdin), *(_forward(channel, tag, source) for tag, source in outputs.items())]
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        code = await asyncio.shield(ended)
    except asyncio.CancelledError:
        kill_tree(child.pid)
        raise
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for tag, source in outputs.items():
            for data in descriptors.last_output(source):
                channel.send_nowait(tag + data)
            loop.add_reader(source, _discard, source)
    return code if code >= 0 else 128 - code


def _read(descriptor: int) -> bytes | None:
    """b"" at the end, None if there is nothing yet."""
    try:
        return descriptors.read(descriptor, 1 << 16)
    except BlockingIOError:
        return None
    except OSError:
        return b""  # A terminal's way of ending.


def _discard(descriptor: int) -> None:
    """A server in the background would die at its next print if nobody read it."""
    if _read(descriptor) == b"":
        asyncio.get_running_loop().remove_reader(descriptor)
        descriptors.close(descriptor)


async def _until_ready(descriptor: int, add: Callable[..., Any], remove: Callable[[int], Any]) -> None:
    ready = asyncio.Event()
    add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)


async def _forward(channel: Channel, tag: bytes, source: int) -> None:
    loop = asyncio.get_running_loop()
    while True:
        await _until_ready(source, loop.add_reader, loop.remove_reader)
        if (data := _read(source)) == b"":
            return
        if data:
            await channel.send(tag + data)


async def _feed(channel: Channel, stdin: int) -> None:
    loop = asyncio.get_running_loop()
    try:
        async for message in channel:
            if message[:1] == RESIZE:
                _resize(stdin, message[1:])
                continue
            data = memoryview(message)[1:]
            while data:
                await _until_ready(stdin, loop.add_writer, loop.remove_writer)
                with contextlib.suppress(BlockingIOError):
                    data = data[descriptors.write(stdin, data) :]
    finally:
        descriptors.close(stdin)
