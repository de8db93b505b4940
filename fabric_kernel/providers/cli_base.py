"""The base of providers that drive a command-line program."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import re
import shutil
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, ClassVar

from fabric_kernel.config.images import default_image, resolve_image
from fabric_kernel.errors import FabricError, ProviderError, TransientError, UnavailableError, UsageError
from fabric_kernel.providers.contract import Listing, Machine, Process, Provider
from fabric_kernel.providers.processes import LocalProcess, run_to_end
from fabric_kernel.providers.retry import with_retries

CALL_SECONDS = 60.0
DOWNLOAD_SECONDS = 3600.0
"""The time limit of calls that may fetch an image."""

_CREATE_SECONDS = 300.0
_KEPT_OUTPUT = 4096
_LONGEST_LINE = 1 << 16
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")

Symptom = tuple[str, type[FabricError], str]
"""A pattern in a program's complaint, the error that it means, and the fix."""


class CliProvider(Provider):
    """Subclasses give the program's arguments; this runs it, bounds each call and words its failures."""

    program: ClassVar[str]
    install_hint: ClassVar[str]
    symptoms: ClassVar[Sequence[Symptom]] = ()

    def why_unusable(self) -> str | None:
        if shutil.which(self.program):
            return None
        return f"`{self.program}` is not on PATH. {self.install_hint}"

    def check_options(self) -> None:
        super().check_options()
        if self.target.image is not None and not re.fullmatch(r"\w\S*", self.target.image):
            raise UsageError(f"'{self.target.image}' is not the name of an image, such as python:3.12.")

    @property
    def image(self) -> str:
        return resolve_image(self.target.image) if self.target.image else default_image()

    def require_whole_cpus(self) -> None:
        if self.target.cpus is not None and self.target.cpus % 1:
            raise UsageError(f"{self.name} gives whole CPUs. Try --cpus {math.ceil(self.target.cpus)}.")

    def command(self, *arguments: str) -> Sequence[str]:
        """The whole command line of a call. Extend it to add flags that every call takes."""
        if reason := self.why_unusable():
            raise UnavailableError(reason)
        return [self.program, *arguments]

    @abstractmethod
    def exec_arguments(self, machine: Machine, *, terminal: bool) -> Sequence[str]:
        """The arguments that, followed by a command, run it on the machine with stdin open."""

    async def spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        process = await LocalProcess.start(self.command(*self.exec_arguments(machine, terminal=False), *argv))
        try:
            # Raises `SandboxGoneError`, which the program would only print. It runs while the program starts.
            await self.attach(machine)
        except BaseException:
            await process.close()
            raise
        return process

    def terminal_command(self, machine: Machine, argv: Sequence[str]) -> Sequence[str]:
        return self.command(*self.exec_arguments(machine, terminal=True), *argv)

    async def find(self, machine: Machine) -> Listing | None:
        """The machine's entry in the listing, for programs that can't be asked about one machine."""
        return next((entry for entry in await self.list() or () if entry.machine.id == machine.id), None)

    async def call_to_create(self, *arguments: str, stdin: bytes = b"") -> None:
        """A call that outlasts a cancellation: cut short, it could make the machine after `destroy`."""
        call = asyncio.ensure_future(self.call(*arguments, stdin=stdin, seconds=_CREATE_SECONDS))
        try:
            await asyncio.shield(call)
        except asyncio.CancelledError:
            await asyncio.gather(call, return_exceptions=True)
            raise

    async def wait_for_creation(self, *arguments: str) -> None:
        """Wait while a call with these arguments runs: a host that was killed leaves its last one behind."""
        deadline = time.monotonic() + CALL_SECONDS
        while await asyncio.to_thread(_is_running, arguments):
            if time.monotonic() > deadline:
                raise TransientError(f"`{self.program}` is still making that sandbox. Stop it again later.")
            await asyncio.sleep(0.2)

    async def remove(self, machine: Machine, *arguments: str) -> None:
        """Make a call that deletes a machine. It may fail, as long as the machine is not listed then."""
        try:
            await self.call(*arguments)
        except ProviderError:
            if await self.find(machine):
                raise

    async def call(self, *arguments: str, stdin: bytes = b"", seconds: float = CALL_SECONDS) -> str:
        """The program's stdout. A complaint that `symptoms` calls transient is retried."""

        async def attempt() -> str:
            async with self._running(arguments, stdin, seconds) as process:
                finished = await run_to_end(process)
            if finished.code:
                raise self.failure((finished.stderr or finished.stdout).decode(errors="replace"))
            return finished.stdout.decode(errors="replace")

        return await with_retries(attempt)

    async def call_json(self, *arguments: str, stdin: bytes = b"") -> Any:
        """The program's reply, parsed. None if it printed nothing."""
        reply = await self.call(*arguments, stdin=stdin)
        try:
            return json.loads(reply) if reply.strip() else None
        except ValueError:
            raise ProviderError(
                f"`{self.program}` answered with something other than JSON: {last_lines(reply)}. Upgrade it."
            ) from None

    async def follow(
        self,
        activity: str,
        *arguments: str,
        failure: Callable[[str], FabricError],
        stdin: bytes = b"",
        secrets: Sequence[str] = (),
    ) -> None:
        """Run a long call, showing its newest line as progress. `failure` words the end of its output."""
        self.host.reporter.progress(activity)
        hidden = sorted((line for secret in secrets for line in secret.splitlines() if line), key=len)
        output = ""

        def show(lines: bytes) -> None:
            nonlocal output
            text = lines.decode(errors="replace")
            for secret in reversed(hidden):
                text = text.replace(secret, "***")
            if text.strip():
                output = f"{output}\n{text}"[-_KEPT_OUTPUT:]
                self.host.reporter.progress(f"{activity}: {last_lines(output, 1)}")

        async def watch(read: Callable[[], Awaitable[bytes]]) -> None:
            unfinished = b""  # Held back, since it may end in half a secret.
            while piece := await read():
                lines, _, unfinished = (unfinished + piece).replace(b"\r", b"\n").rpartition(b"\n")
                unfinished = unfinished[-_LONGEST_LINE:]
                show(lines)
            show(unfinished)

        async with self._running(arguments, stdin, DOWNLOAD_SECONDS) as process:
            await asyncio.gather(watch(process.read), watch(process.read_stderr))
            code = await process.wait()
        if code:
            raise failure(output.strip() or f"exit code {code}")

    def failure(self, complaint: str) -> FabricError:
        """The error for a failed call, in the program's own words and with the fix where one is known."""
        said = f"{self.program}: {last_lines(complaint) or 'failed without a word'}."
        for pattern, error, fix in self.symptoms:
            if re.search(pattern, complaint, re.IGNORECASE):
                return error(f"{said} {fix}")
        return ProviderError(said)

    @contextlib.asynccontextmanager
    async def _running(
        self, arguments: Sequence[str], stdin: bytes, seconds: float
    ) -> AsyncIterator[Process]:
        process = await LocalProcess.start(self.command(*arguments))
        try:
            async with asyncio.timeout(seconds):
                with contextlib.suppress(TransientError):  # The program has exited; its stderr says why.
                    await process.write(stdin)
                process.close_stdin()
                yield process
        except TimeoutError:
            raise UnavailableError(
                f"`{self.program}` gave no answer in {seconds:g} s. See that it works in a terminal."
            ) from None
        finally:
            await process.close()


def _is_running(arguments: Sequence[str]) -> bool:
    import psutil

    wanted = set(arguments)
    return any(wanted.issubset(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


def last_lines(output: str, count: int = 3) -> str:
    """The end of a program's output as one short printable line, without a final full stop."""
    lines = [_UNPRINTABLE.sub("", line).strip() for line in output.splitlines()]
    telling = [line for line in lines if line and not re.match(r"(See|Run) '.* --help'", line)]
    text = " ".join(telling[-count:]).rstrip(".")
    return text if len(text) <= 600 else f"{text[:300]} … {text[-300:]}"


def mebibytes(size: int) -> int:
    return math.ceil(size / 2**20)
