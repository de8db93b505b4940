"""Runs one command line, and turns its outcome into output and an exit code."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
from pathlib import Path

from fabric_kernel.cli.console import Console
from fabric_kernel.cli.table import find_command, help_on, in_terminal_words, overview, read_words
from fabric_kernel.commands.spec import Call, Command
from fabric_kernel.config.log import explain, log_loop_error
from fabric_kernel.errors import SandboxTimeoutError, UsageError
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.supervisor.supervisor import Supervisor

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_RUN_A_COMMAND = ("exec", "run", "shell")


def run(words: list[str]) -> int:
    received: list[int] = []
    try:
        return asyncio.run(_until_signal(words, received))
    except BrokenPipeError:
        received.append(getattr(signal, "SIGPIPE", signal.SIGTERM))
    except asyncio.CancelledError:
        pass
    # Only an end by the signal itself makes a shell leave its loop.
    signal.signal(received[0], signal.SIG_DFL)
    os.kill(os.getpid(), received[0])
    return 128 + received[0]


async def _until_signal(words: list[str], received: list[int]) -> int:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    loop.set_exception_handler(log_loop_error)
    # A signal that is ignored, as under nohup, stays so.
    caught = [number for number in _ENDING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]

    def on_signal(number: int, _: object) -> None:
        assert task
        received.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Who can't wait leaves the rest to the watchdog.
        if len(received) == 1:
            loop.call_soon_threadsafe(task.cancel)

    for number in caught:
        signal.signal(number, on_signal)
    if words[:1] == ["--json"] and words[1:]:
        words = [words[1], "--json", *words[2:]]
    console = Console(in_terminal_words)
    try:
        return await _dispatch(words, console)
    except BrokenPipeError:
        raise
    except Exception as error:
        console.notice(f"fabric: {explain(error)}")
        return _code_for(error, words[0].lower() if words else "")


def _code_for(error: Exception, name: str) -> int:
    if type(error) is UsageError:
        return 2
    if name in _RUN_A_COMMAND:
        return 124 if isinstance(error, SandboxTimeoutError) else 125
    return 1


async def _dispatch(words: list[str], console: Console) -> int:
    if not words or words[0] in ("--help", "-h", "help"):
        console.write("stdout", (help_on(find_command(words[1])) if words[1:] else overview()) + "\n")
        return 0
    command = find_command(words[0])
    with contextlib.closing(HostSession(Path.cwd(), console)) as session:
        call = Call(Supervisor(session, console))
        read_words(command, words[1:], call)
        if call.has("help"):
            console.write("stdout", help_on(command) + "\n")
            return 0
        return await _run(command, call, console)


async def _run(command: Command, call: Call, console: Console) -> int:
    try:
        data, card = await command.run(call)
    finally:
        console.end_progress()
    if call.has("json"):
        console.write("stdout", json.dumps(data) + "\n")
    elif card:
        console.write("stdout", in_terminal_words(card.text()) + "\n")
    return data.get("exit_code", int(data.get("ok") is False)) & 0xFF
