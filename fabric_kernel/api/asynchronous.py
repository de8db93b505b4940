"""`AsyncSandbox`: a sandbox for a program, on the caller's event loop."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from fabric_kernel.api import sandboxes
from fabric_kernel.api.arguments import as_list, check, check_given, check_made_by_create
from fabric_kernel.api.awaitable import Entering
from fabric_kernel.api.handles import AsyncForward, AsyncHandle
from fabric_kernel.api.results import ExecResult, Execution, ExecutionError, SandboxInfo, Snapshot
from fabric_kernel.api.runs import Collector, OnResult, OnText, run_program, run_python
from fabric_kernel.api.sandboxes import PathLike
from fabric_kernel.config.quantities import parse_duration
from fabric_kernel.errors import DetachedError, FabricError, SandboxGoneError, UsageError
from fabric_kernel.migration.delivery import FileChoice, Moved
from fabric_kernel.migration.restore import restore_into
from fabric_kernel.sandbox.capture import take_snapshot
from fabric_kernel.sandbox.languages import language_named, script_for
from fabric_kernel.sandbox.lifetime.inventory import describe_record
from fabric_kernel.sandbox.lifetime.machine import time_when_detached
from fabric_kernel.sandbox.lifetime.record import all_records, find_record, record_folder
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.phase import Phase
from fabric_kernel.sandbox.scratch import is_scratch
from fabric_kernel.sandbox.shell import in_shell
from fabric_kernel.sandbox.tasks import cancel
from fabric_kernel.supervisor.activity import Activity
from fabric_kernel.supervisor.forwards import Forwards
from fabric_kernel.workspace.listing import FileInfo

held: dict[tuple[asyncio.AbstractEventLoop, str], AsyncSandbox] = {}
"""A sandbox runs until it is stopped, even if the program drops its last reference."""


class AsyncSandbox:
    """Get one from `create` or `resume`. Commands and transfers may overlap; Python code takes turns."""

    def __init__(self, sandbox: LiveSandbox, *, keep: bool = False, moved: Moved | None = None) -> None:
        check_made_by_create(sandbox, LiveSandbox, "AsyncSandbox")
        self.sandbox, self.id, self.provider = sandbox, sandbox.id, sandbox.target.provider
        self.moved = moved
        """What the `handoff` or `delegate` that made this sandbox carried, and what it could not."""
        self._keep, self._is_stopped = keep, False
        self._turn, self._ending = asyncio.Lock(), asyncio.Lock()
        self._started: set[asyncio.Task[Execution]] = set()
        self._forwards = Forwards(sandbox.session.reporter, Activity(sandbox.session.clock), sandbox)
        self._key = asyncio.get_running_loop(), sandbox.id
        sandbox.listen(lambda message: None)
        held[self._key] = self

    @classmethod
    def create(
        cls,
        target: str | None = None,
        *,
        workspace: PathLike | None = None,
        keep: bool = False,
        **options: Any,
    ) -> Entering[AsyncSandbox]:
        """A new sandbox, which ends with this process unless `keep`. Await it, or use `async with`.

        Its workspace is private and empty, unless `workspace` names a folder to share or sync.
        """

        async def create() -> AsyncSandbox:
            check_given(target=target, workspace=workspace, keep=keep)
            return cls(await sandboxes.create(target, workspace, keep, options), keep=keep)

        return Entering(create())

    @classmethod
    def resume(cls, id: str, *, force: bool = False) -> Entering[AsyncSandbox]:
        """The live sandbox with this id or name. It never creates one."""

        async def resume() -> AsyncSandbox:
            check(id=id, force=force)
            record = find_record(id)
            known = held.get((asyncio.get_running_loop(), record.id))
            if known and known.sandbox.is_mine():
                return known
            return cls(await sandboxes.resume(record, force=force))

        return Entering(resume())

    @staticmethod
    async def list() -> builtins.list[SandboxInfo]:
        """The live sandboxes of every process, oldest first."""
        return [SandboxInfo(describe_record(record)) for record in all_records()]

    @property
    def status(self) -> str:
        """`running`, `reconnecting`, `detached`, `stopping`, `stopped` or `gone`."""
        if self._is_stopped or not record_folder(self.id).exists():
            return "stopped"
        return self.sandbox.status()["status"]

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        cwd: PathLike | None = None,
        env: Mapping[str, str | None] | None = None,
        stdin: bytes | str | None = None,
        timeout: float | None = None,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
    ) -> ExecResult:
        """Run a shell command, or a program and its arguments. A timeout kills all that it started."""
        check(command=command)
        check_given(cwd=cwd, env=env, stdin=stdin, timeout=timeout, on_stdout=on_stdout, on_stderr=on_stderr)
        collector, folder = Collector(on_stdout, on_stderr), None if cwd is None else os.fspath(cwd)
        done = await run_program(self._live(), _argv(command), collector, timeout, folder, env, stdin)
        return ExecResult(done.exit_code, done.stdout, done.stderr, done.truncated)

    async def run_code(
        self,
        code: str,
        language: str = "python",
        *,
        timeout: float | None = None,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        on_result: OnResult | None = None,
    ) -> Execution:
        """Python runs as a cell, which a timeout interrupts. Other languages run as a program."""
        check(code=code, language=language)
        check_given(timeout=timeout, on_stdout=on_stdout, on_stderr=on_stderr, on_result=on_result)
        return await self._run_code(code, language, timeout, Collector(on_stdout, on_stderr, on_result))

    async def start(
        self,
        command: str | Sequence[str] | None = None,
        *,
        code: str | None = None,
        language: str = "python",
        cwd: PathLike | None = None,
        env: Mapping[str, str | None] | None = None,
        stdin: bytes | str | None = None,
        timeout: float | None = None,
    ) -> AsyncHandle:
        """Begin a command as `exec` does, or `code` as `run_code` does, and return at once."""
        check(language=language)
        check_given(command=command, code=code, cwd=cwd, env=env, stdin=stdin, timeout=timeout)
        sandbox, folder = self._live(), None if cwd is None else os.fspath(cwd)
        if command is not None and code is None:
            argv = _argv(command)
            handle = AsyncHandle(lambda out: run_program(sandbox, argv, out, timeout, folder, env, stdin))
        elif command is not None or code is None:
            raise UsageError("`start` takes a command or `code=`. Pass one of them.")
        elif (cwd, env, stdin) != (None, None, None):
            raise UsageError("`cwd`, `env` and `stdin` are for a command, not for `code=`. Leave them out.")
        else:
            handle = AsyncHandle(functools.partial(self._run_code, code, language_named(language), timeout))
        self._started.add(handle.task)
        handle.task.add_done_callback(self._started.discard)
        await asyncio.sleep(0)  # Code takes its turn ahead of the caller's next.
        return handle

    async def forward(self, port: int, local_port: int | None = None) -> AsyncForward:
        """The sandbox's port on this computer's loopback: at the same number, or if that is taken any."""
        check(port=port)
        check_given(local_port=local_port)
        self._live()
        return AsyncForward(self._forwards, await self._forwards.open(port, local_port))

    async def write_file(self, path: PathLike, data: bytes | str) -> None:
        """Atomically, making its folders. Text is written as UTF-8."""
        check(path=path, data=data)
        await self._live().write_file(path, data)

    async def read_file(self, path: PathLike) -> bytes:
        check(path=path)
        return await self._live().read_file(path)

    async def list_files(self, path: PathLike = ".") -> builtins.list[FileInfo]:
        """The names in one folder, sorted. Each is text, and has `.size`, `.modified` and `.is_dir`."""
        check(path=path)
        return await self._live().list_files(path)

    async def upload(self, source: PathLike, destination: PathLike | None = None) -> builtins.list[str]:
        """Copy a file, a folder or a glob's matches in. Returns the files written."""
        check(source=source)
        check_given(destination=destination)
        return (await self._live().upload(_on_host(source), destination)).paths

    async def download(self, source: PathLike, destination: PathLike | None = None) -> builtins.list[str]:
        """The reverse of `upload`, by default into this process's current folder."""
        check(source=source)
        check_given(destination=destination)
        sandbox = self._live()
        report = await sandbox.download(source, _on_host(destination or "."))
        return [os.path.join(sandbox.workspace.folder, path) for path in report.paths]

    async def snapshot(self, name: str | None = None) -> Snapshot:
        """Save the files, variables and packages. The snapshot outlives the sandbox."""
        from fabric_kernel.snapshots.shapes import check_name

        check_given(name=name)
        check_name(name := name or "")
        async with self._kernel() as sandbox:
            return Snapshot.of(await take_snapshot(sandbox.session, sandbox, name=name))

    async def restore(
        self, snapshot: Snapshot | str, *, files: FileChoice | None = None, trust: bool = False
    ) -> Moved:
        """Go back to a snapshot, given also by id or name. If that fails, the state is as it was."""
        check(snapshot=snapshot, trust=trust)
        check_given(files=files)
        wanted = snapshot.id if isinstance(snapshot, Snapshot) else snapshot
        async with self._kernel() as sandbox:
            manifest = await asyncio.to_thread(sandbox.session.store.find, sandbox.session.root, wanted)
            choice = _file_choice(files, sandbox.workspace.root)
            moved, _ = await restore_into(sandbox.session, manifest, sandbox, choice, trust=trust)
        return sandboxes.tell(moved)

    async def handoff(
        self, target: str, *, strict: bool = False, trust: bool = False, **options: Any
    ) -> AsyncSandbox:
        """A new sandbox with the files and variables of this one, which stops. After a failure it runs on."""
        check(target=target, strict=strict, trust=trust)
        async with self._kernel() as sandbox:
            other, moved = await sandboxes.copy_to(
                sandbox, target, options, apart=False, strict=strict, trust=trust
            )
            arrived = AsyncSandbox(other, moved=sandboxes.tell(moved))
            arrived._forwards, self._forwards = self._forwards, arrived._forwards
            arrived._forwards.lead_to(other)
            try:
                await self.stop()
            except FabricError as error:
                sandbox.session.reporter.notice(f"{error} Fabric keeps trying to stop it.")
            await arrived._forwards.follow()
        return arrived

    async def delegate(
        self, target: str, *, strict: bool = False, trust: bool = False, **options: Any
    ) -> AsyncSandbox:
        """Like `handoff`, but this sandbox keeps running."""
        check(target=target, strict=strict, trust=trust)
        async with self._kernel() as sandbox:
            other, moved = await sandboxes.copy_to(
                sandbox, target, options, apart=True, strict=strict, trust=trust
            )
        return AsyncSandbox(other, moved=sandboxes.tell(moved))

    async def detach(self, duration: float | str | timedelta | None = None) -> None:
        """Leave the sandbox running for `resume`: by default for 1 h where it is billed, else 24 h."""
        check_given(duration=duration)
        if isinstance(duration, timedelta):
            duration = duration.total_seconds()
        async with self._ending:
            sandbox = self._live()
            seconds = (
                time_when_detached(sandbox.target) if duration is None else parse_duration(str(duration))
            )
            await sandbox.detach(seconds)
            await self._forwards.close()
            sandbox.workspace.close()
            self._forget()

    async def stop(self) -> None:
        """Bring a shared workspace's last files home, and end the sandbox. Harmless twice."""
        async with self._ending:
            if not self._is_stopped:
                self._forget()
                await self._forwards.close()
                await cancel(*self._started)
                self._is_stopped = await sandboxes.end(self.sandbox)

    async def __aenter__(self) -> AsyncSandbox:
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._keep and self.sandbox.phase is not Phase.DETACHED:
            await self.stop()

    def __repr__(self) -> str:
        return f"<Sandbox {self.id} on {self.sandbox.label}, {self.status}>"

    async def _run_code(
        self, code: str, language: str, timeout: float | None, collector: Collector
    ) -> Execution:
        if language_named(language) != "python":
            done = await run_program(self._live(), script_for(language, code), collector, timeout)
            if done.exit_code:
                done.error = ExecutionError("ExitCode", str(done.exit_code), done.stderr)
            return done
        async with self._kernel() as sandbox:
            return await run_python(sandbox, code, collector, timeout)

    def _forget(self) -> None:
        if held.get(self._key) is self:
            del held[self._key]

    def _live(self) -> LiveSandbox:
        if self.status == "detached":
            raise DetachedError(f"Sandbox {self.id} was detached. `Sandbox.resume` goes back to it.")
        if self.status in ("stopping", "stopped"):
            raise SandboxGoneError(f"Sandbox {self.id} is stopped. Create another.")
        return self.sandbox

    @contextlib.asynccontextmanager
    async def _kernel(self) -> AsyncIterator[LiveSandbox]:
        """A turn in the kernel, which is replaced if it has crashed."""
        async with self._turn:
            sandbox = self._live()
            await sandbox.ready()
            yield sandbox


def _argv(command: str | Sequence[str]) -> list[str]:
    argv = in_shell(command) if isinstance(command, str) else [*map(os.fspath, as_list(command))]
    if not argv:
        raise UsageError("The command is empty. Name a program.")
    return argv


def _file_choice(files: FileChoice | None, root: Path) -> FileChoice:
    """An empty list chooses no file."""
    if files is None:
        return "all" if is_scratch(root) else "cells"
    if files in ("cells", "all", "none"):
        return files
    return [Path(os.path.normpath(path)).as_posix() for path in as_list(files)] or "none"


def _on_host(path: PathLike) -> str:
    text = os.fspath(path)
    return text and os.path.join(os.getcwd(), os.path.expanduser(text))
