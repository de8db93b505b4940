"""`doctor TARGET`: starts a real sandbox there, tries it, and removes it again."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fabric_kernel.config.log import explain
from fabric_kernel.config.options import Pair
from fabric_kernel.config.secrets import Secrets
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, SandboxError, TrustError, UsageError
from fabric_kernel.providers import run_to_end
from fabric_kernel.reporter import Reporter, format_bytes, format_duration
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.furnishings import furnish
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.machine import ManagedMachine
from fabric_kernel.sandbox.lifetime.record import read_record, remove_unused_scratch
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import execute_request
from fabric_kernel.sandbox.scratch import new_scratch
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.shell import OnOutput

_CHECK_SECONDS = 120.0
_LEAST_FREE_BYTES = 100_000_000
_FILE_BYTES = 100_000
_ROUND_TRIPS = 5
_RATE_BYTES = (1 << 18, 1 << 20, 1 << 22, 1 << 24)
_RATE_SECONDS = 1.0
"""A transfer that takes this long is large enough to measure."""
_SHORTEST_SECRET = 4


class Check(NamedTuple):
    check: str
    ok: bool
    detail: str


class Redacting(Reporter):
    """Keeps keys, the values of `--env` and the home folder's path out of what a user will paste."""

    def __init__(self, reporter: Reporter, secrets: Secrets) -> None:
        self._reporter, self._secrets = reporter, secrets
        self._names = secrets.known_values()

    def learn(self, target: Target) -> None:
        values = {each.name: each.value or self._secrets.get(each.name) for each in target.env}
        values |= {each.name: self._secrets.get(each.name) for each in target.secret}
        self._names |= {
            value: name for name, value in values.items() if len(value or "") >= _SHORTEST_SECRET and value
        }

    def redact(self, text: str) -> str:
        for value in sorted(self._names, key=len, reverse=True):
            text = text.replace(value, f"<{self._names[value]}>")
        text = re.sub(r"(?<=://)[^\s/@:]*:[^\s/@]+@", "<login>@", text)
        return re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}(?=[/\\])", "~", text)

    def notice(self, text: str) -> None:
        self._reporter.notice(self.redact(text))

    def progress(self, text: str, done: float | None = None, total: float | None = None) -> None:
        self._reporter.progress(self.redact(text), done, total)

    @property
    def can_ask(self) -> bool:
        return self._reporter.can_ask

    async def ask(self, prompt: str, *, secret: bool = False) -> str:
        return await self._reporter.ask(prompt, secret=secret)


class Trial:
    """The sandbox gets an empty workspace, so no file of the project is sent or changed."""

    def __init__(self, session: HostSession, typed: Collection[Pair]) -> None:
        """`typed` are the options on the command line, as against those of `.fabric`."""
        self.checks: list[Check] = []
        self._typed = typed
        self._reporter = Redacting(session.reporter, Secrets(session.root))
        self._folder = session.folder
        self._machine: ManagedMachine | None = None
        self._current = "setup"

    async def run(self, find_target: Awaitable[Target], *, agreed: bool) -> None:
        """A wrong command line raises. Any other fault is a failed check."""
        workspace, sandbox = new_scratch(), None
        try:
            with contextlib.closing(
                HostSession(self._folder, self._reporter, workspace=workspace)
            ) as session:
                try:
                    with self._noting_failure():
                        target = await find_target
                        sandbox = await self._start(session, target, agreed)
                        await self._use(sandbox, target.dir)
                finally:
                    if self._machine:
                        self._begin("cleanup")
                        with self._noting_failure():
                            self._passed(await _clean_up(self._machine, sandbox))
        finally:
            remove_unused_scratch(str(workspace))

    async def _start(self, session: HostSession, target: Target, agreed: bool) -> LiveSandbox:
        self._reporter.learn(target)
        provider = startup.check_target(session, target)
        # The trial's files must not mix with those of the user's folder there.
        target = dataclasses.replace(target, dir=None, requirements=None)
        if not provider.runs_setup:  # Those of `.fabric` may need the project's files.
            setup = tuple(command for command in target.setup if ("setup", command) in self._typed)
            target = dataclasses.replace(target, setup=setup)
        flags = " ".join("--" + name.replace("_", "-") for name in target.given_options())
        self._passed(f"{target.label} with {flags}" if flags else target.label)
        if provider.billed and not agreed:
            self._begin("consent")
            await self._ask_to_pay(target)

        self._begin("login")
        began = time.monotonic()
        async with startup.new_machine(session, target) as machine:
            self._machine = machine
            await _run_something(machine)
            self._passed(f"a process started there after {format_duration(time.monotonic() - began)}")
            self._begin("python")
            began = time.monotonic()
            sandbox = await furnish(session, machine, kernel=True)
        self._passed(f"{sandbox.python}, with a kernel after {format_duration(time.monotonic() - began)}")
        return sandbox

    async def _ask_to_pay(self, target: Target) -> None:
        cost = f"{target.label} bills for the sandbox that this starts, which runs for about a minute."
        if not self._reporter.can_ask:
            raise TrustError(f"{cost} Add --yes to go on.")
        if (await self._reporter.ask(f"{cost} Go on? [y/N] ")).lower() not in ("y", "yes"):
            raise TrustError("You said no, so nothing was started.")

    async def _use(self, sandbox: LiveSandbox, folder: str | None) -> None:
        checks: dict[str, Callable[[LiveSandbox], Awaitable[str]]] = {
            "disk": functools.partial(_check_disk, chosen=folder),
            "cell": _check_cell,
            "upload": _check_upload,
            "download": _check_download,
            "round trip": _check_round_trip,
            "rate": _check_rate,
        }
        for name, check in checks.items():
            self._begin(name)
            with self._noting_failure():
                try:
                    async with asyncio.timeout(_CHECK_SECONDS):
                        self._passed(await sandbox.while_reachable(check(sandbox)))
                except TimeoutError:
                    raise SandboxError(f"It did not finish in {format_duration(_CHECK_SECONDS)}.") from None
            if not (self.checks[-1].ok or sandbox.is_connected):
                return

    def _begin(self, name: str) -> None:
        self._current = name
        self._reporter.progress(f"Checking: {name}")

    def _passed(self, detail: str) -> None:
        self.checks.append(Check(self._current, True, self._reporter.redact(detail)))

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, UsageError) and not self.checks:
                raise
            self.checks.append(Check(self._current, False, self._reporter.redact(str(explain(error)))))


async def _run_something(machine: ManagedMachine) -> None:
    """Some providers make no connection until they start a process."""
    try:
        finished = await run_to_end(await machine.provider.spawn(machine.record.machine, ["true"]))
        if finished.code:
            said = finished.stderr.decode(errors="replace").strip()[-300:] or "no message"
            raise SandboxError(f"Starting a process there failed with code {finished.code}: {said}")
    except FabricError:
        machine.note_agent_ended()
        raise


async def _command(
    sandbox: LiveSandbox, argv: Sequence[str], on_output: OnOutput, stdin: AsyncIterator[bytes] | None = None
) -> None:
    if code := await sandbox.run_command(argv, on_output, stdin=stdin):
        raise SandboxError(f"`{argv[0]}` failed there with code {code}.")


async def _cell(sandbox: LiveSandbox, code: str, expression: str = "None") -> str:
    """Returns the `repr` of the expression."""
    request = execute_request(code, user_expressions={"value": expression})
    reply = (await sandbox.run_cell(request, lambda _: None)).read()
    outcome = reply.get("user_expressions", {}).get("value", reply)
    if outcome.get("status") != "ok":
        raise SandboxError(f"A cell failed with {outcome.get('ename')}: {str(outcome.get('evalue'))[:300]}")
    return str(outcome["data"]["text/plain"])


async def _check_disk(sandbox: LiveSandbox, chosen: str | None) -> str:
    """Of a `--dir` that does not exist yet, the nearest folder above it is looked at."""
    path = f"pathlib.Path.home() / pathlib.Path({chosen!r}).expanduser()" if chosen else "pathlib.Path.cwd()"
    code = f"path = {path}\nfolder = next(each for each in (path, *path.parents) if each.exists())"
    free = int(await _cell(sandbox, f"import os, pathlib, shutil\n{code}", "shutil.disk_usage(folder).free"))
    name = chosen or "the sandbox's workspace"
    if await _cell(sandbox, "pass", "os.access(folder, os.W_OK)") != "True":
        raise SandboxError(f"You can't write to {name}. Name another folder with --dir.")
    if free < _LEAST_FREE_BYTES:
        raise SandboxError(f"Only {format_bytes(free)} is free in {name}. Free some, or use another --dir.")
    return f"{format_bytes(free)} free in {name}"


async def _check_cell(sandbox: LiveSandbox) -> str:
    facts = "f'{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs'"
    return "ran on " + (await _cell(sandbox, "import os, platform", facts)).strip("'")[:200]


async def _check_upload(sandbox: LiveSandbox) -> str:
    (sandbox.workspace.root / "up.bin").write_bytes(content := os.urandom(_FILE_BYTES))
    await sandbox.sync()
    digest = "hashlib.sha256(pathlib.Path('up.bin').read_bytes()).hexdigest()"
    if await _cell(sandbox, "import hashlib, pathlib", digest) != repr(hashlib.sha256(content).hexdigest()):
        raise SandboxError("A file from this computer arrived there with other bytes.")
    return f"a cell read a file of {format_bytes(_FILE_BYTES)} from this computer"


async def _check_download(sandbox: LiveSandbox) -> str:
    code = f"pathlib.Path('down.bin').write_bytes(made := os.urandom({_FILE_BYTES}))"
    digest = await _cell(sandbox, f"import hashlib, os, pathlib\n{code}", "hashlib.sha256(made).hexdigest()")
    await sandbox.sync()
    path = sandbox.workspace.root / "down.bin"
    if not path.is_file() or repr(hashlib.sha256(path.read_bytes()).hexdigest()) != digest:
        raise SandboxError("A file that a cell wrote did not come home whole.")
    return f"a cell's file of {format_bytes(_FILE_BYTES)} came home"


async def _seconds(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def _check_round_trip(sandbox: LiveSandbox) -> str:
    times = [await _seconds(_cell(sandbox, "pass")) for _ in range(_ROUND_TRIPS)]
    return f"{statistics.median(times) * 1000:.0f} ms for an empty cell, the median of {_ROUND_TRIPS}"


async def _check_rate(sandbox: LiveSandbox) -> str:
    async def noise(size: int) -> AsyncIterator[bytes]:
        for _ in range(size // _RATE_BYTES[0]):
            yield os.urandom(_RATE_BYTES[0])

    async def up(size: int) -> None:
        await _command(sandbox, ["wc", "-c"], lambda *_: None, noise(size))

    async def down(size: int) -> None:
        await _command(sandbox, ["head", "-c", str(size), "/dev/urandom"], lambda *_: None)

    async def rate(transfer: Callable[[int], Awaitable[None]]) -> str:
        for size in _RATE_BYTES:
            if (seconds := await _seconds(transfer(size))) >= _RATE_SECONDS:
                break
        return f"{format_bytes(size / seconds)}/s"

    return f"{await rate(up)} up, {await rate(down)} down"


async def _clean_up(machine: ManagedMachine, sandbox: LiveSandbox | None) -> str:
    record, provider = machine.record, machine.provider
    if sandbox:
        await sandbox.end(Reason.DISCARD)
    if record.machine.persistent:
        return "the machine is yours, so it keeps running"
    try:
        listed = await provider.list() or ()
    finally:
        await provider.close()
    if read_record(record.id) or any(
        each.machine.id == record.id and each.status != "stopped" for each in listed
    ):
        raise SandboxError(f"Sandbox {record.id} may still be there. Run `fabric gc`.")
    return "the sandbox is gone"
