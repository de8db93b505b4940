"""The half of `LiveSandbox` that describes a sandbox, and that moves state in and out of it."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any

from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.requests.declarations import Answer, Operation, P
from fabric_kernel.config.target import Target
from fabric_kernel.config.values import format_network, format_secret
from fabric_kernel.errors import FabricError
from fabric_kernel.sandbox.autosaves import SandboxAutosaves
from fabric_kernel.sandbox.parts import SYNC_ERRORS, Parts
from fabric_kernel.sandbox.phase import Phase
from fabric_kernel.sandbox.runtime import ON_HOST, Runtime, Saved, Surroundings
from fabric_kernel.sandbox.steps import SandboxStep
from fabric_kernel.sandbox.tasks import together

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest
    from fabric_kernel.workspace import SyncReport

_STATUS = {Phase.STARTING: "running", Phase.LIVE: "running", Phase.CRASHED: "running"}
"""The phases that `status` has another word for."""


class SandboxRuntime(Runtime):
    def __init__(self, parts: Parts) -> None:
        record, provider = parts.record, parts.provider
        self.id, self.target, self.label = record.id, record.target, record.target.label
        self.session, self.workspace = parts.session, parts.workspace
        self.python = ""
        self.created = record.created
        self.is_local, self.is_billed = provider.local, provider.billed
        self.pauses_at_deadline = provider.pauses_at_deadline
        self.has_hard_ttl = bool(record.machine.ttl_ends and record.machine.deadline)
        """Its provider's limit comes soon after `time_limit`, and does not wait for a save."""
        self.is_persistent = record.machine.persistent
        """The user named the machine or already had it, so Fabric leaves it running."""
        self.is_disposable = parts.machine.goes_whole and not provider.local
        """The machine is elsewhere, and its disk is deleted with it."""
        self.kernels_started = 0
        self.autosaves = SandboxAutosaves(parts, self)
        self._parts = parts
        self._users_of_files = 0
        self._sending, self._is_stocked = asyncio.Lock(), asyncio.Event()
        self._import_ahead: list[str] = []
        if not provider.local:
            parts.kernel.hold_output_for(lambda: parts.files.bring_home_now())
        self._offered: dict[str, Any] | None = None

    @property
    def phase(self) -> Phase:
        return self._parts.lifecycle.phase

    @property
    def trouble(self) -> FabricError | None:
        """Why the link is down, while it is being mended."""
        return self._parts.link.trouble

    @property
    def is_connected(self) -> bool:
        return self._parts.is_connected

    @property
    def has_kernel(self) -> bool:
        return self._parts.kernel.running

    @property
    def is_busy(self) -> bool:
        """Whether a request to the kernel is unanswered, even one that nobody waits for any more."""
        return self._parts.kernel.is_busy

    @property
    def has_inherited_cell(self) -> bool:
        """Whether a cell that an earlier owner sent is still running."""
        return self._parts.kernel.busy_on_arrival

    @property
    def inherited_count(self) -> int:
        """The number of the last cell that ran there before this process came."""
        return self._parts.kernel.count

    @property
    def is_kept(self) -> bool:
        """Whether it outlives its owner."""
        return self._parts.record.kept

    @property
    def deadline(self) -> float | None:
        """The Unix time at which it ends, by a limit of the user's or of the provider's."""
        return self._parts.machine.deadline

    @property
    def time_limit(self) -> float | None:
        """The Unix time at which Fabric ends it."""
        return self._parts.record.until

    @property
    def workspace_path(self) -> str:
        """The project's folder, as the sandbox sees it."""
        return self._parts.link.workspace

    @property
    def bytes_sent(self) -> int:
        return self._parts.link.bytes_sent

    @property
    def bytes_received(self) -> int:
        return self._parts.link.bytes_received

    @property
    def untrusted(self) -> bool:
        return self._parts.record.untrusted

    def is_mine(self) -> bool:
        """Whether this process still owns and can reach it. It reads the record."""
        return not self._parts.link.failure and self._parts.machine.is_mine()

    def distrust(self) -> None:
        if not self.untrusted and self.label not in ON_HOST:
            self._parts.record.update(untrusted=True)

    def status(self) -> dict[str, Any]:
        now, lease, deadline = self.session.clock.now(), self._parts.machine.lease_ends, self.deadline
        return {
            "provider": self.target.provider,
            "target": self.label,
            "sandbox_id": self.id,
            "status": _STATUS.get(self.phase, self.phase.value),
            "python": self.python,
            "isolated": self._parts.provider.isolated,
            "workspace": str(self.workspace.root),
            "sandbox_workspace": self.workspace_path,
            "image": self.target.image,
            "name": self.target.name,
            "network": format_network(True if self.target.network is None else self.target.network),
            "secrets": [format_secret(each) for each in self.target.secret],
            "needs_host": self.target.needs_proxy,
            "billed": self.is_billed,
            "persistent": self.is_persistent,
            "age_seconds": round(now - self.created, 1),
            "lease_seconds": lease and round(lease - now, 1),
            "ends_in_seconds": deadline and round(deadline - now, 1),
        }

    async def start_kernel(self, *, fresh: bool = False) -> None:
        """Start the kernel unless it runs. With `fresh`, kill the one that runs first."""
        with self.session.step(SandboxStep.START_KERNEL):
            await self._parts.kernel.start(fresh=fresh)
        self.kernels_started += 1
        self._parts.update_phase()
        if self._offered:
            await self._parts.packages.offer(self._offered)

    @property
    def missing_packages(self) -> list[str]:
        """For each that the last state to come here needed in vain: its name, the reason and the fix."""
        return self._parts.packages.missing

    async def offer(self, catalog: dict[str, Any]) -> None:
        """Install any of these packages when a cell first imports it."""
        if catalog != self._offered:
            await self._parts.packages.offer(catalog)
            self._offered = catalog

    def shares_packages_with(self, target: Target) -> bool:
        """Whether a new sandbox of this session on `target` has all the packages that this one has."""
        # One that was attached may have another project's layer.
        is_ours = self._parts.record.project == str(self.session.folder)
        return is_ours and self._parts.packages.are_all_on(target, self.session.root)

    async def operate(self, operation: Operation[P, Answer], /, *_: P.args, **params: P.kwargs) -> Answer:
        return await self._parts.link.operate(operation, *_, **params)

    async def look_up(self, names: Sequence[str]) -> Surroundings:
        if not self.has_kernel:
            return Surroundings(None, {})
        return Surroundings(**await self.operate(shell_requests.look_up, names=list(names)))

    async def sync(self) -> SyncReport:
        return await self._parts.files.sync()

    async def sync_before_leaving(self) -> bool:
        try:
            await self._parts.while_reachable(self.sync())
        except SYNC_ERRORS as error:
            if not self.is_connected:
                raise
            self.session.reporter.notice(
                f"The files on {self.label} are not in sync with those here. {error}"
            )
            return False
        return True

    async def save(self, names: Sequence[str] | None = None) -> Saved:
        with self.session.step(SandboxStep.SAVE_VARIABLES):
            return await self._parts.carrier.save(None if names is None else list(names))

    async def fetch(self, saved: Saved) -> int:
        with self.session.step(SandboxStep.FETCH_VARIABLES):
            return await self._parts.carrier.fetch(saved)

    async def release(self, saved: Saved) -> None:
        if self.is_connected:
            with contextlib.suppress(FabricError):  # What is not released goes with the sandbox.
                await self._parts.carrier.release(saved)

    async def packages_in_use(self, modules: Sequence[str]) -> list[dict[str, Any]]:
        return await self._parts.packages.in_use(list(modules), self.session.store)

    async def catalog(self) -> dict[str, Any]:
        # The notebook's first environment stays on offer through every later move.
        return self._offered or await self._parts.packages.catalog()

    async def free_memory(self) -> int | None:
        """In bytes, or None where the sandbox can't tell."""
        room, grows_to = await self._parts.carrier.room(), self._parts.record.machine.memory_limit
        return max(room or 0, grows_to) if grows_to else room

    @contextlib.asynccontextmanager
    async def taking_over(
        self, source: Runtime, saved: Saved, libraries: Sequence[str] = ()
    ) -> AsyncIterator[None]:
        """Surrounds the delivery of all of `source`'s variables, whose chunks need then not be copied.

        Those of `libraries` that the variables need are imported while these are on their way.
        """
        self._import_ahead = [name for name in libraries if name in saved.get("modules", ())]
        async with self._parts.carrier.lending(saved):
            yield
        if isinstance(source, SandboxRuntime):
            self._parts.carrier.succeed(source._parts.carrier)

    async def hold(self, saved: Saved) -> None:
        """Send variables ahead, and keep them there until `stock` has them too. It needs no kernel."""
        held = saved | {"pin": os.urandom(8).hex()}
        await self._send(held)
        await self._is_stocked.wait()
        await self.release(held)

    async def stock(self, manifest: Manifest) -> tuple[int, list[str]]:
        assert manifest.variables
        with self.session.step(SandboxStep.SEND_VARIABLES):
            sent, notices = await together(self._send(manifest.variables), self._follow_packages(manifest))
        self._is_stocked.set()
        return sent, notices

    async def _send(self, saved: Saved) -> int:
        async with self._sending:  # Two at once would both send the chunks that they share.
            return await self._parts.carrier.send(saved)

    async def _follow_packages(self, manifest: Manifest) -> list[str]:
        notices = await self._parts.packages.follow(manifest.packages, self.session.store)
        names, self._import_ahead = self._import_ahead, []
        if names and not self._parts.packages.stale:
            with contextlib.suppress(
                FabricError
            ):  # Loading the variables meets the same fault, and says why.
                await self.operate(shell_requests.import_libraries, names=names)
        return notices

    async def rebuild(self, names: Sequence[str]) -> shell_requests.Rebuilt:
        async with self._using_files():
            return await super().rebuild(names)

    async def clear(self) -> None:
        await self.start_kernel(fresh=True)

    async def load(self, saved: Saved, *, replace: bool = True) -> dict[str, Any]:
        packages, timeout = self._parts.packages, self.session.settings.load_timeout
        stale, packages.stale = packages.stale, []
        if stale and replace:
            await self.start_kernel(fresh=True)  # Compiled code can't be unloaded.
        elif stale:
            self.session.reporter.notice(
                f"The kernel on {self.label} had loaded an earlier {', '.join(stale)}."
            )
        async with self._using_files():
            with self.session.step(SandboxStep.LOAD_VARIABLES):
                return await self._parts.carrier.load(saved, replace=replace, timeout=timeout)

    @contextlib.asynccontextmanager
    async def _using_files(self, code: str = "") -> AsyncIterator[None]:
        """Surrounds a cell, a command or a load: it sees the host's edits, and its writes come home."""
        await self._parts.hide_keys()
        await self._parts.files.before_cell(code)
        self._users_of_files += 1  # Subshells and commands run beside a cell.
        try:
            await self._parts.update_git()
            yield
        finally:
            self._users_of_files -= 1
            if not self._users_of_files:
                self._parts.files.after_cell()
