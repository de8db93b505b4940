"""One live sandbox, as the rest of Fabric uses it: a few verbs, over parts that are private."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fabric_kernel.common.requests import kernel as kernel_requests
from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.requests.declarations import Answer, P, Request
from fabric_kernel.errors import FabricError
from fabric_kernel.events import AwaitedEvent, Event, Unsubscribe
from fabric_kernel.link.answers import Exchange
from fabric_kernel.sandbox import shell
from fabric_kernel.sandbox.lifetime import ending
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.machine_folders import state_folder_for
from fabric_kernel.sandbox.lifetime.unowned import Unowned
from fabric_kernel.sandbox.messages import Listener, Message
from fabric_kernel.sandbox.parts import Parts
from fabric_kernel.sandbox.sandbox_runtime import SandboxRuntime

if TYPE_CHECKING:
    from fabric_kernel.workspace import SyncReport, TransferReport
    from fabric_kernel.workspace.copy import Missing, PathLike
    from fabric_kernel.workspace.listing import FileInfo

T = TypeVar("T")
_INTERRUPTS = 5
"""A cell that has to stop gets one a second, since one that comes before the code has begun is lost."""


class LiveSandbox(SandboxRuntime):
    """Made by `startup.create` or `recorded.attach`; left by `end`, `detach`, `retire` or `leave`."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.on_phase = parts.lifecycle.on_change
        self.on_restart: AwaitedEvent[[str]] = AwaitedEvent()
        """Awaited in the new kernel after a crash, before any cell. It gets the cause, as a sentence."""
        self.unowned = Unowned(parts, self)
        """Its lifetime as a job's sandbox."""
        self.on_distrust: Event[[]] = Event()
        """Emitted before untrusted state is first loaded here."""
        self._restarting = asyncio.Lock()

    def distrust(self) -> None:
        was_untrusted = self.untrusted
        super().distrust()
        if self.untrusted != was_untrusted:
            self.on_distrust.emit()

    # The kernel.

    async def ready(self) -> None:
        """Wait for the link, and replace a kernel that has ended. If that fails, the next call retries."""
        kernel = self._parts.kernel
        if self._parts.link.trouble:
            await self._parts.link.until_up()  # A cell that is interrupted meanwhile must never run.
        async with self._restarting:
            if not self.phase.is_in_use:
                raise self._parts.lifecycle.cause or AssertionError(self.phase)
            if kernel.running:
                return
            death = kernel.death
            self.session.reporter.progress("Starting a new kernel" if death else "Starting the kernel")
            try:
                await self.start_kernel(fresh=bool(death))
                if death:
                    await self.on_restart.emit(f"The kernel {death}.")
            except BaseException:
                if death and kernel.running:
                    kernel.declare_dead(death)  # It has only some of the variables that it should have.
                raise

    async def run_cell(
        self,
        request: Message,
        on_output: Listener | None = None,
        *,
        on_start: Callable[[], object] = lambda: None,
        stop_if_cancelled: bool = False,
    ) -> Message:
        """Run an `execute_request` in a ready kernel with the host's latest files, and return its reply.

        Output goes to `on_output`, else to the listener. `on_start` is called once the request is sent.
        A cancelled cell runs on, unless `stop_if_cancelled`: a kernel that ignores interrupts is then killed.
        """
        await self.ready()
        async with self._using_files(str(request.read().get("code", ""))):
            self._parts.check_keys_hidden()
            reply = self._parts.kernel.request(request, on_output)
            try:
                on_start()
                return await asyncio.shield(reply)
            except asyncio.CancelledError:
                if stop_if_cancelled:
                    await self._stop_cell(reply)
                raise
            finally:
                reply.cancel()

    def ask(self, request: Message, on_output: Listener | None = None) -> asyncio.Future[Message]:
        """Send the kernel a request that is not a cell. The future gives its reply."""
        return self._parts.kernel.request(request, on_output)

    def send(self, message: Message) -> None:
        """Send the kernel a message. Any reply goes to the listener."""
        self._parts.kernel.send(message)

    def listen(self, listener: Listener) -> Unsubscribe:
        """Get the kernel's messages that no request claims, first those that came before anyone listened."""
        return self._parts.kernel.listen(listener)

    def interrupt(self) -> None:
        """Takes effect as soon as the link is up, and then spares the cells that were sent after it."""
        self._parts.kernel.interrupt()

    async def catch_up(self) -> None:
        """Wait for the output that the sandbox has held so far."""
        await self._parts.kernel.catch_up()

    async def exit_kernel(self) -> None:
        """Let the kernel's process exit as at a shutdown, and start an empty one."""
        await self.call(kernel_requests.shut_down)
        await self.start_kernel(fresh=True)

    async def is_at_work(self) -> bool:
        """Whether a cell or a command runs, or a process, thread or task that one started."""
        match await self.call(kernel_requests.activity):
            case {"running": False, "children": 0}:
                return False
            case {"busy": False, "children": 0}:
                return bool(await self.operate(shell_requests.background_work))
        return True

    async def _stop_cell(self, reply: asyncio.Future[Message]) -> None:
        for _ in range(_INTERRUPTS):
            self.interrupt()
            if (await asyncio.wait([reply], timeout=1))[0]:
                reply.exception()  # A kernel that died of it has stopped too.
                return
        if self.is_connected:  # Otherwise the interrupt takes effect when the link is back.
            reply.cancel()
            self._parts.kernel.declare_dead("ignored an interrupt")
            await self.ready()

    # Commands and other requests to the agent.

    async def run_command(
        self,
        argv: Sequence[str],
        on_output: shell.OnOutput,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: AsyncIterator[bytes | shell.Size] | None = None,
        terminal: shell.Size | None = None,
    ) -> int:
        """Run a program with the host's latest files. Cancelling kills it and all that it started."""
        link = self._parts.link
        async with self._using_files(" ".join(argv)):
            self._parts.check_keys_hidden()
            try:
                return await shell.run_command(
                    link, argv, on_output, cwd=cwd, env=env, stdin=stdin, terminal=terminal
                )
            except BaseException:
                if self.is_connected:
                    await shell.after_kill(link)
                raise

    async def call(self, request: Request[P, Answer], /, *_: P.args, **params: P.kwargs) -> Answer:
        """Run one of the agent's requests to its answer."""
        return await self._parts.link.call(request, *_, **params)

    def channel(self, request: Request[P, Answer], /, *_: P.args, **params: P.kwargs) -> Exchange[Answer]:
        """Start one of the agent's requests that exchange messages. Use it in a `with` block."""
        return self._parts.link.channel(request, *_, **params)

    async def while_reachable(self, work: Awaitable[T]) -> T:
        """Await `work`, but raise `UnreachableError` when the link has been down for ten seconds."""
        return await self._parts.while_reachable(work)

    async def install(self, packages: list[dict[str, Any]]) -> list[str]:
        """Install what `packages_in_use` listed elsewhere. Returns notices of all that is not as it was."""
        return await self._parts.packages.follow(packages, self.session.store)

    # Files.

    @property
    def folder_identity(self) -> Path | None:
        """The same for the sandboxes that share a project folder. None for the host's own folder."""
        return None if self.is_local else state_folder_for(self._parts.record, self._parts.link)

    async def send_edits(self) -> None:
        """As before a cell, at any time."""
        await self._parts.files.send_edits()

    async def bring_files_home(self) -> None:
        """Those that are finished, without the scan that `sync` makes."""
        await self._parts.files.bring_home_now()

    async def upload(
        self, source: PathLike, destination: PathLike | None = None, *, cwd: str | None = None
    ) -> TransferReport:
        return await self._parts.files.upload(source, destination, cwd=cwd)

    async def download(
        self, source: PathLike, destination: PathLike | None = None, *, cwd: str | None = None
    ) -> TransferReport:
        return await self._parts.files.download(source, destination, cwd=cwd)

    async def resume_sync(self, missing: Missing) -> SyncReport:
        """Sync, and say what becomes of the files whose absence on the host has paused it."""
        return await self._parts.files.sync(missing)

    async def read_file(self, path: PathLike) -> bytes:
        return await self._parts.files.read_file(path)

    async def write_file(self, path: PathLike, data: bytes | str) -> None:
        await self._parts.files.write_file(path, data)

    async def list_files(self, path: PathLike = ".") -> list[FileInfo]:
        return await self._parts.files.list_files(path)

    # The ways to be done with it.

    async def end(
        self, reason: Reason, *, snapshot: dict[str, Any] | None = None, delete_machine: bool = False
    ) -> None:
        """See `ending.end`. With `snapshot`, fields of a manifest, the variables are saved first."""
        note = ending.plan_ending(self._parts.record, reason, snapshot, delete_machine=delete_machine)
        await ending.end(self._parts, self, note)

    async def discard(self) -> None:
        """End a sandbox that holds none of the user's work. What fails is left to the watchdog."""
        with contextlib.suppress(FabricError, OSError):
            await self.end(Reason.DISCARD)

    async def keep(self) -> float | None:
        """Let a new sandbox outlive this process. Returns when it ends: None is when it is stopped."""
        until = await self._parts.machine.lease_for_keeping()
        await self._parts.end_at(until)
        self._parts.record.update(kept=True, until=until)
        return until

    async def detach(self, seconds: float | None) -> None:
        """Leave the sandbox running for this long, or paused if it is idle and its provider can do that."""
        parts = self._parts
        parts.record.check_is_no_job()
        await self.sync_before_leaving()
        pause = parts.provider.pausable and not await self.while_reachable(self.is_at_work())
        await parts.machine.keep(seconds)
        if self.target.needs_proxy:
            self.session.reporter.notice(
                f"Sandbox {self.id} needs this computer for HTTP, so its requests fail until you attach."
            )
        try:
            await ending.let_run_alone(parts, pause=pause)
        finally:
            await parts.leave()

    async def retire(
        self, reason: Reason, *, keep_for: float | None = None, snapshot: dict[str, Any] | None = None
    ) -> None:
        """End a sandbox that cells have left, or detach it for `keep_for` seconds. A failure is a notice."""
        try:
            if not self.is_mine():
                await self.leave()
            elif keep_for:
                await self._detach_even_if_unreachable(keep_for)
            else:
                await self.end(reason, snapshot=snapshot)
        except (FabricError, OSError) as error:
            self.session.reporter.notice(f"{error} Fabric keeps trying to bring its files home and stop it.")

    async def leave(self) -> None:
        """Disconnect. The watchdog then ends the sandbox, unless it is kept or another process has it."""
        await self._parts.leave()

    async def _detach_even_if_unreachable(self, seconds: float) -> None:
        try:
            await self.detach(seconds)
        except (FabricError, OSError):
            try:
                await self._parts.machine.keep(seconds)  # Its last files come home at its end.
            finally:
                await self.leave()
