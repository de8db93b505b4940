"""The parts of a live sandbox, which only `sandbox/` may touch. The rest of Fabric uses `LiveSandbox`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fabric_kernel.common.requests import agent as agent_requests
from fabric_kernel.config.target import Mount
from fabric_kernel.config.values import WORKSPACE
from fabric_kernel.errors import (
    AuthError,
    ConfigError,
    DetachedError,
    FabricError,
    KernelDiedError,
    SandboxError,
    TransferError,
    UnreachableError,
    UsageError,
)
from fabric_kernel.link import Destination, Link
from fabric_kernel.packages import Layers, Packages
from fabric_kernel.proxy.placeholders import read_credentials
from fabric_kernel.sandbox.lifetime.machine import GRACE_SECONDS, ManagedMachine
from fabric_kernel.sandbox.lifetime.machine_folders import state_folder_for
from fabric_kernel.sandbox.phase import Lifecycle, Phase
from fabric_kernel.sandbox.remote_kernel import RemoteKernel
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.shell import run_command
from fabric_kernel.sandbox.tasks import Tasks, cancel
from fabric_kernel.workspace import Copy, dotenv, open_copy
from fabric_kernel.workspace.git_mirror import GitMirror

if TYPE_CHECKING:
    from fabric_kernel.snapshots import StateCarrier

T = TypeVar("T")
SYNC_ERRORS = (TransferError, ConfigError, SandboxError)
"""What a sync raises. While the link is up, these concern files, and must not keep the user from leaving."""


class Parts:
    """A machine, the link to its agent, and what stands on that link."""

    def __init__(self, session: HostSession, machine: ManagedMachine) -> None:
        record, reporter, local = machine.record, session.reporter, machine.provider.local
        assert record.destination is not None
        self.session, self.machine = session, machine
        self.record, self.provider = record, machine.provider
        self.lifecycle = Lifecycle(record.id)
        self.workspace = session.workspace_at(Path(record.workspace), Path(record.folder))
        self.link = Link(
            self.provider, record.machine, Destination(**record.destination), session.settings.link_timeout
        )
        self.kernel = RemoteKernel(self.link, reporter)
        layers = Layers(record.target, session.root)
        self.packages = Packages(self.link, layers, record.target, local=local, reporter=reporter)
        self._private = record.home / "private" if local else None
        self._git = None if local else GitMirror(self.link, self.workspace.root, reporter)
        self._dotenv = self._private and dotenv.DotenvView(self.workspace.root, self._private)
        self._proxy: asyncio.Task[None] | None = None
        self.link.on_reconnect.subscribe(machine.reattached)
        self.link.on_change.subscribe(self._on_link_change)
        self.kernel.on_end.subscribe(self._on_kernel_end)

    @functools.cached_property
    def files(self) -> Copy:
        """Made on first use, since only the agent's greeting tells which folder it is."""
        return open_copy(
            self.workspace,
            self.link,
            shared=self.provider.local or self.record.shares_folder,
            state_folder=state_folder_for(self.record, self.link),
            private=self._private,
            links=self.record.target.link,
            is_chosen=bool(self.record.target.dir),
            reporter=self.session.reporter,
        )

    @functools.cached_property
    def carrier(self) -> StateCarrier:
        from fabric_kernel.snapshots import StateCarrier

        return StateCarrier(
            self.link, self.session.store, self._private, self.session.reporter, self.packages.was_installing
        )

    @property
    def is_connected(self) -> bool:
        return not (self.link.trouble or self.link.failure)

    async def start_proxy(self) -> None:
        """Serve the sandbox's HTTP requests until `disconnect`, if its target asks for that."""
        target, reporter, secrets = self.record.target, self.session.reporter, self.provider.host.secrets
        if not target.needs_proxy:
            return
        from fabric_kernel.proxy.server import ProxyServer

        try:
            credentials = read_credentials(target, secrets)
        except (AuthError, ConfigError, UsageError) as error:
            credentials = []  # That must not keep the user from a sandbox that holds their work.
            reporter.notice(f"Requests from sandbox {self.record.id} get no secret. {error}")
        server = ProxyServer(
            self.link, target, credentials, secrets.env_file.parent, self.record.home, reporter
        )
        await server.listen(self.session.settings.link_timeout)
        self._proxy = Tasks(reporter).start(server.serve(), "The proxy")

    async def hide_keys(self) -> None:
        """Update the `.env` that an isolated local sandbox sees, and cover the real one again if need be."""
        if not (self._dotenv and self._dotenv.refresh()):
            return
        shown = [Mount(str(self.workspace.root), each) for each in (WORKSPACE, self.link.workspace)]
        paths = self._dotenv.paths_in([*shown, *self.record.target.mount])
        await self.provider.cover(self.record.machine, dotenv.COPY, paths)
        if not await run_command(self.link, ["sh", "-c", dotenv.IS_COVERED, "sh", *paths], lambda *_: None):
            self._dotenv.exposed = []

    def check_keys_hidden(self) -> None:
        """For cells and commands. A load goes on, since recovery comes before the handoff that mends this."""
        if self._dotenv and (keys := self._dotenv.exposed):
            raise SandboxError(
                f"Nothing was run, because it could read {', '.join(keys)} in .env, which was made or "
                "replaced since this sandbox started. `%fabric handoff --new` goes on in one that can't."
            )

    def update_phase(self) -> None:
        """Bring the phase of a sandbox that is in use in line with its link and its kernel."""
        if not self.lifecycle.phase.is_in_use:
            return
        if self.link.failure:
            self.lifecycle.enter(Phase.GONE, self.link.failure)
        elif self.link.trouble:
            self.lifecycle.enter(Phase.RECONNECTING, self.link.trouble)
        elif self.kernel.death:
            self.lifecycle.enter(Phase.CRASHED, KernelDiedError(f"The kernel {self.kernel.death}."))
        else:
            self.lifecycle.enter(Phase.LIVE)

    async def while_reachable(self, work: Awaitable[T], patience: float = 10.0) -> T:
        """Await `work`, but raise `UnreachableError` when the link has been down for `patience` seconds."""
        task = asyncio.ensure_future(work)
        down = 0
        try:
            self.link.retry_now()
            while not (await asyncio.wait([task], timeout=patience / 10))[0]:
                down = down + 1 if self.link.trouble else 0
                if down >= 10:
                    raise UnreachableError(f"Sandbox {self.record.id} can't be reached. {self.link.trouble}")
            return task.result()
        finally:
            await cancel(task)

    async def update_git(self) -> None:
        """A local sandbox sees the repository itself."""
        if self._git and not self.record.shares_folder:
            await self._git.update()

    async def end_at(self, moment: float | None) -> None:
        """Have the agent end the sandbox's processes soon after this Unix time, should no host do it."""
        seconds = moment and moment + GRACE_SECONDS - self.session.clock.now()
        await self.link.call(agent_requests.end_after, seconds=seconds)

    async def disconnect(self) -> None:
        """Close the link and all that stands on it. This process stays the machine's owner, if it was."""
        if self.lifecycle.phase.is_in_use:
            left = DetachedError(f"Sandbox {self.record.id} was detached. Attach to it to go back.")
            self.lifecycle.enter(Phase.DETACHED, left)
        try:
            await cancel(self._proxy)
            await self.kernel.close()
            for part in (self.files, self.packages):
                with contextlib.suppress(FabricError):  # The link has ended, and their requests with it.
                    await part.close()
        finally:
            await self.link.close()

    async def leave(self) -> None:
        """Disconnect. The watchdog then ends the sandbox, unless it is kept or another process has it."""
        try:
            await self.disconnect()
        finally:
            await self.machine.let_go()

    def _on_link_change(self) -> None:
        if self.link.trouble:
            self.session.reporter.progress(f"Reconnecting to {self.record.target.label}. {self.link.trouble}")
        self.update_phase()

    def _on_kernel_end(self, error: FabricError) -> None:
        if isinstance(error, KernelDiedError):
            self.update_phase()
        elif self.lifecycle.phase.is_in_use:
            self.lifecycle.enter(Phase.DETACHED if isinstance(error, DetachedError) else Phase.GONE, error)
