"""One attempt to log in with the system's `ssh`, whose prompts come to Fabric through `SSH_ASKPASS`."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import IO

from fabric_kernel.config.home import home_folder
from fabric_kernel.errors import AuthError, UnavailableError
from fabric_kernel.providers.ssh.config import HostConfig, ssh_command
from fabric_kernel.providers.ssh.master import Master
from fabric_kernel.providers.ssh.prompts import Prompts
from fabric_kernel.providers.ssh.route import LOGIN_SECONDS
from fabric_kernel.providers.ssh.transcript import Transcript

_PASSPHRASE_PROMPT = re.compile(r"Enter passphrase for key '(.*)': ")
_CHECK_SECONDS = 0.25

# By their prompts, and only in memory. With them, reconnecting needs nobody.
_passphrases: dict[str, str] = {}


class Login:
    def __init__(self, config: HostConfig, prompts: Prompts) -> None:
        self._config, self._prompts = config, prompts
        self._transcript = Transcript(config)
        self._questions: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Queue()
        self._tried_passphrases: dict[str, str] = {}
        self._wrong_passphrase: str | None = None
        self._is_asking = False
        prompts.may_ask = config.get("batchmode") != "yes"

    async def run(self, options: dict[str, object]) -> Master:
        """Returns a master that is logged in. `options` go to `ssh`."""
        master, prompts = Master.new(), self._prompts
        options = options | {"LogLevel": "DEBUG1", "ControlPersist": "no"}
        argv = ssh_command(self._config.route, "-T", "-N", "-M", "-S", str(master.socket), **options)
        try:
            async with asyncio.timeout(self._config.connect_seconds) as prompts.deadline:
                await self._follow(master, argv)
        except BaseException as error:
            prompts.finish(logged_in=False)
            await master.release()
            if isinstance(error, TimeoutError):
                raise (prompts.lapsed() if prompts.unanswered else self._transcript.no_answer()) from None
            raise
        prompts.finish(logged_in=True)
        # An older `ssh` can't tell its own request for a passphrase from a host's imitation.
        if self._config.names_who_asks:
            _passphrases.update(self._tried_passphrases)
        return master

    async def _follow(self, master: Master, argv: list[str]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            env = await stack.enter_async_context(self._askpass(master.folder))
            ssh = master.start(argv, env)
            assert ssh.stdout and ssh.stderr
            stdout = await stack.enter_async_context(_reading(ssh.stdout))
            stderr = await stack.enter_async_context(_reading(ssh.stderr))
            # `ssh` closes its stdout when it has logged in, or else when it exits.
            jobs = (stdout.read(), self._answer_questions(), self._listen(stderr))
            settled, answering, listening = tasks = [asyncio.create_task(job) for job in jobs]
            try:
                while not (settled.done() or master.socket.exists()):
                    await asyncio.wait(tasks[:2], timeout=_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                    if answering.done():
                        answering.result()
                if not master.socket.exists():
                    await asyncio.wait([listening], timeout=1)
                    if self._is_asking:
                        raise self._prompts.lapsed()
                    typed = self._prompts.needed_typing
                    raise self._transcript.failure(typed=typed, wrong_passphrase=self._wrong_passphrase)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    @contextlib.asynccontextmanager
    async def _askpass(self, folder: Path) -> AsyncIterator[dict[str, str]]:
        """Yields the environment in which `ssh`, and the `ssh` of each jump host, send prompts here."""
        server = await asyncio.start_unix_server(
            lambda *ends: self._questions.put_nowait(ends), folder / "ask"
        )
        program = [sys.executable, "-IS", str(Path(__file__).with_name("askpass.py")), str(folder / "ask")]
        try:
            with _executable(f'#!/bin/sh\nexec {shlex.join(program)} "$@"\n', folder) as script:
                # Before 8.4, `ssh` uses the program only if there seems to be a display.
                display = {"DISPLAY": os.environ.get("DISPLAY") or "none"}
                yield {**os.environ, **display, "SSH_ASKPASS": str(script), "SSH_ASKPASS_REQUIRE": "force"}
        finally:
            server.close()
            while not self._questions.empty():
                self._questions.get_nowait()[1].close()

    async def _listen(self, stderr: asyncio.StreamReader) -> None:
        unfinished = b""
        while piece := await stderr.read(1 << 16):
            *lines, unfinished = (unfinished[-(1 << 16) :] + piece).split(b"\n")
            if unfinished and not b"debug".startswith(unfinished[:5]):
                lines, unfinished = [*lines, unfinished], b""  # A banner need not end its last line.
            for line in (each.decode(errors="replace").rstrip("\r") for each in lines):
                had_answered = self._transcript.host_answered
                if self._transcript.add(line):
                    self._prompts.host_said(line + "\n")
                elif self._transcript.host_answered and not had_answered:
                    self._prompts.unanswered = False
                    self._prompts.allow(LOGIN_SECONDS)

    async def _answer_questions(self) -> None:
        while True:
            reader, writer = await self._questions.get()
            with contextlib.closing(writer):
                if line := await reader.readline():
                    answer = await self._answer(*json.loads(line))
                    writer.write(answer.encode(errors="replace") + b"\n")

    async def _answer(self, kind: str, prompt: str) -> str:
        if kind == "none":  # Only a message, such as to touch a hardware key.
            self._prompts.host_said(prompt + "\n")
            return ""
        key = _PASSPHRASE_PROMPT.fullmatch(prompt)
        if key and prompt in self._tried_passphrases:
            self._wrong_passphrase = key[1]
            _passphrases.pop(prompt, None)
        answer = _passphrases.get(prompt)
        if answer is None:
            answer = await self._ask(prompt, secret=not (kind == "confirm" or _is_about_host_key(prompt)))
        if key:
            self._tried_passphrases[prompt] = answer
        return answer

    async def _ask(self, prompt: str, *, secret: bool) -> str:
        if not self._prompts.can_ask:
            if self._prompts.needed_typing and not _PASSPHRASE_PROMPT.fullmatch(prompt):
                raise AuthError(f"{self._config.address} asks for more than was typed. Run the cell again.")
            raise self._transcript.nobody_to_ask(prompt)
        self._is_asking = True
        answer = await self._prompts.ask(prompt, secret=secret)
        self._is_asking = False
        return answer


def _is_about_host_key(prompt: str) -> bool:
    return prompt.startswith(("The authenticity of host", "Please type 'yes'", "Warning: the "))


@contextlib.contextmanager
def _executable(script: str, folder: Path) -> Iterator[Path]:
    """The script as a program in `folder`, or in Fabric's home if `folder` is mounted `noexec`."""
    for parent in (folder, home_folder("ssh")):
        path = parent / f"askpass-{folder.name}"
        try:
            path.write_text(script)
            path.chmod(0o700)
            if os.access(path, os.X_OK):
                yield path
                return
        finally:
            path.unlink(missing_ok=True)
    raise UnavailableError(
        f"No program can run from {folder.parent} or {parent}, so `ssh` can't ask for a password. "
        "Set FABRIC_HOME to a folder that is not mounted noexec."
    )


@contextlib.asynccontextmanager
async def _reading(pipe: IO[bytes]) -> AsyncIterator[asyncio.StreamReader]:
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
    with contextlib.closing(transport):
        yield reader
