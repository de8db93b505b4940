"""One live sandbox: a machine, the link to its agent, and what stands on that link."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from fabric_kernel.common.requests import agent as agent_requests
from fabric_kernel.common.requests import kernel as kernel_requests
from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.requests.declarations import Answer, Operation, P
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, SandboxError, SandboxGoneError
from fabric_kernel.link import Link
from fabric_kernel.packages import Layers, Packages
from fabric_kernel.sandbox.lifetime.claim import LAST_WORDS, Claim
from fabric_kernel.sandbox.remote_kernel import RemoteKernel
from fabric_kernel.sandbox.runtime import ON_HOST, Runtime, Saved, Surroundings
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import cancel, together
from fabric_kernel.workspace import Workspace, open_copy

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest, StateCarrier

T = TypeVar("T")


class LiveSandbox(Runtime):
    """Made by `starting.create` or `starting.reopen`; ended by `ending.stop`, `detach` or `leave`."""

    def __init__(
        self, session: HostSession, claim: Claim, workspace: Workspace, link: Link, layers: Layers
    ) -> None:
        self.session, self.claim, self.workspace, self.link = session, claim, workspace, link
        self.record, self.provider = claim.record, claim.provider
        self.label = self.target.label
        self.python = ""
        local, reporter = self.provider.local, session.reporter
        self.kernel = RemoteKernel(link, reporter)
        self.packages = Packages(link, layers, self.target, local=local, reporter=reporter)
        self._private = self.record.home / "private" if local else None
        self.files = open_copy(
            workspace,
            link,
            shared=local,
            state_folder=self.record.home / "sync",
            private=self._private,
            links=self.target.link,
            reporter=reporter,
        )
        self._offered: dict[str, Any] | None = None
        link.on_reconnect, link.on_change = claim.reattached, self._show_trouble

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def target(self) -> Target:
        return self.record.target

    @property
    def untrusted(self) -> bool:
        return self.record.untrusted

    def distrust(self) -> None:
        if not self.untrusted and self.label not in ON_HOST:
            self.record.update(untrusted=True)

    @functools.cached_property
    def carrier(self) -> StateCarrier:
        from fabric_kernel.snapshots import StateCarrier

        return StateCarrier(self.link, self.session.store, self._private, self.session.reporter)

    def status(self) -> dict[str, Any]:
        now, lease, deadline = time.time(), self.claim.lease_ends, self.claim.deadline
        return {
            "provider": self.target.provider,
            "target": self.label,
            "sandbox_id": self.id,
            "status": "gone" if self.link.failure else "reconnecting" if self.link.trouble else "running",
            "python": self.python,
            "isolated": self.provider.isolated,
            "workspace": str(self.workspace.root),
            "sandbox_workspace": self.link.workspace,
            "image": self.target.image,
            "name": self.target.name,
            "billed": self.provider.billed,
            "persistent": self.record.machine.persistent,
            "age_seconds": round(now - self.record.created, 1),
            "lease_seconds": lease and round(lease - now, 1),
            "ends_in_seconds": deadline and round(deadline - now, 1),
        }

    def hint_at_host_file(self, error_text: str) -> None:
        """If a cell failed on a path that only the host has, show the command that fixes it."""
        if self.label not in ON_HOST and (
            hint := self.workspace.host_only_hint(error_text[:2000], self.link.workspace)
        ):
            self.session.reporter.notice(hint)

    async def start_kernel(self, *, fresh: bool = False) -> None:
        await self.kernel.start(fresh=fresh)
        if self._offered:
            await self.packages.offer(self._offered)

    async def offer(self, catalog: dict[str, Any]) -> None:
        """Install any of these packages when a cell first imports it."""
        self._offered = catalog
        await self.packages.offer(catalog)

    async def operate(self, operation: Operation[P, Answer], /, *_: P.args, **params: P.kwargs) -> Answer:
        return await self.link.operate(operation, *_, **params)

    async def look_up(self, names: Sequence[str]) -> Surroundings:
        if not self.kernel.running:
            return Surroundings(None, {})
        return Surroundings(**await self.operate(shell_requests.look_up, names=list(names)))

    async def is_at_work(self) -> bool:
        """Whether a cell runs, or a process, thread or task that one started."""
        match await self.link.call(kernel_requests.activity):
            case {"running": False}:
                return False
            case {"busy": False, "children": 0}:
                return bool(await self.link.operate(shell_requests.background_work))
        return True

    async def sync(self) -> int:
        return (await self.files.sync()).bytes

    async def save(self, names: Sequence[str] | None = None) -> Saved:
        return await self.carrier.save(None if names is None else list(names))

    async def fetch(self, saved: Saved) -> int:
        return await self.carrier.fetch(saved)

    async def release(self, saved: Saved) -> None:
        if self.link.trouble is None:
            with contextlib.suppress(FabricError):
                await self.carrier.release(saved)

    async def packages_in_use(self, modules: Sequence[str]) -> list[dict[str, Any]]:
        return await self.packages.in_use(list(modules), self.session.store)

    async def catalog(self) -> dict[str, Any]:
        # The notebook's first environment stays on offer through every later move.
        return self._offered or await self.packages.catalog()

    async def stock(self, manifest: Manifest) -> tuple[int, list[str]]:
        assert manifest.variables
        sent, notices = await together(
            self.carrier.send(manifest.variables), self.packages.follow(manifest.packages, self.session.store)
        )
        return sent, notices

    async def clear(self) -> None:
        await self.start_kernel(fresh=True)

    async def load(self, saved: Saved, *, replace: bool = True) -> dict[str, Any]:
        stale, self.packages.stale = self.packages.stale, []
        if stale and replace:
            await self.start_kernel(fresh=True)  # Compiled code can't be unloaded.
        elif stale:
            self.session.reporter.notice(
                f"The kernel on {self.label} had loaded an earlier {', '.join(stale)}."
            )
        await self.files.before_cell()
        try:
            return await self.carrier.load(saved, replace=replace, timeout=self.session.settings.load_timeout)
        finally:
            self.files.after_cell()

    async def while_reachable(self, work: Awaitable[T], patience: float = 10.0) -> T:
        """Await `work`, but give up when the link has been down for `patience` seconds."""
        task = asyncio.ensure_future(work)
        down = 0
        try:
            self.link.retry_now()
            while not (await asyncio.wait([task], timeout=patience / 10))[0]:
                down = down + 1 if self.link.trouble else 0
                if down >= 10:
                    raise SandboxError(f"Sandbox {self.id} can't be reached. {self.link.trouble}")
            return task.result()
        finally:
            await cancel(task)

    def _show_trouble(self) -> None:
        if self.link.trouble:
            self.session.reporter.progress(f"Reconnecting to {self.label}. {self.link.trouble}")

    async def end_at(self, moment: float | None) -> None:
        """Have the agent end the sandbox soon after this, should no host be left to do it."""
        await self.link.call(agent_requests.end_after, seconds=moment and moment + LAST_WORDS - time.time())

    async def hang_up(self) -> None:
        """Stop all that this process does with the sandbox, short of giving up its claim."""
        await self.kernel.close()
        for part in (self.files, self.packages):
            with contextlib.suppress(SandboxGoneError):
                await part.close()
        await self.link.close()
