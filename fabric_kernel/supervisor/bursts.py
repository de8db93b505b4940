"""The sandboxes that `%%fabric` cells run in: one for each target, kept warm between such cells."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fabric_kernel.config.target import Target
from fabric_kernel.reporter import format_duration
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime import ending
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Saved
from fabric_kernel.sandbox.tasks import cancel

if TYPE_CHECKING:
    from fabric_kernel.supervisor.supervisor import Supervisor


@dataclass(eq=False)
class Warm:
    sandbox: LiveSandbox
    cells: int = 0
    """How many have begun there."""
    inputs: set[str] = field(default_factory=set)
    """The variables there that are copies of the notebook's."""
    held: dict[str, Saved] = field(default_factory=dict)
    """By variable, the state that it last came in. The sandbox keeps that, so it need not come again."""
    has_catalog: bool = False
    watching: asyncio.Task[None] | None = None

    @property
    def is_alive(self) -> bool:
        claim = self.sandbox.claim
        return (
            claim.is_mine and not self.sandbox.link.failure and time.time() < (claim.deadline or float("inf"))
        )

    async def hold(self, saved: Saved) -> None:
        earlier = {each["pin"]: each for each in self.held.values()}
        self.held |= dict.fromkeys(saved["carried"], saved)
        for pin in (earlier.keys() | {saved["pin"]}) - {each["pin"] for each in self.held.values()}:
            await self.sandbox.release(earlier.get(pin, saved))


class Bursts:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._session = supervisor, supervisor.session
        self._warm: dict[Target, Warm] = {}
        supervisor.on_close.append(self.stop)

    @contextlib.asynccontextmanager
    async def using(self, target: Target, *, python: bool, new: bool) -> AsyncIterator[Warm]:
        """The sandbox for `target`, with files level before and after. `python` asks for a kernel too."""
        if warm := self._warm.get(target):
            await cancel(warm.watching)
            if not warm.is_alive:
                self._session.reporter.notice(
                    f"Sandbox {warm.sandbox.id} has ended, so this cell gets a new one."
                )
            if new or not warm.is_alive:
                await asyncio.shield(self._retire(warm))
        warm = self._warm.get(target) or await self._start(target, python=python)
        sandbox = warm.sandbox
        try:
            await sandbox.while_reachable(sandbox.sync())
            if python and not sandbox.kernel.running:
                await self._start_kernel(warm)
            await sandbox.files.before_cell()
            try:
                yield warm
            finally:
                sandbox.files.after_cell()
                if not (sandbox.link.failure or sandbox.link.trouble):
                    await sandbox.while_reachable(sandbox.sync())
        finally:
            if self._warm.get(target) is warm:
                warm.watching = asyncio.create_task(self._watch(warm))

    async def stop(self, sandbox_id: str | None = None) -> list[str]:
        """End that sandbox if it is one of these, or all of them. Returns the ids of those that ended."""
        chosen = [warm for warm in self._warm.values() if sandbox_id in (None, warm.sandbox.id)]
        await asyncio.shield(asyncio.gather(*map(self._retire, chosen)))
        return [warm.sandbox.id for warm in chosen]

    async def _start(self, target: Target, *, python: bool) -> Warm:
        async with startup.new_machine(self._session, target) as claim:
            sandbox = await startup.furnish(self._session, claim, kernel=python)
        sandbox.kernel.listen(self._supervisor.frontend.relay)
        warm = self._warm[target] = Warm(sandbox)
        return warm

    async def _start_kernel(self, warm: Warm) -> None:
        sandbox = warm.sandbox
        if sandbox.kernel.death:
            self._session.reporter.notice(
                f"The kernel on {sandbox.label} {sandbox.kernel.death}. This is a new one, "
                "without what earlier %%fabric cells left there."
            )
        await sandbox.start_kernel(fresh=True)
        warm.inputs.clear()

    async def _watch(self, warm: Warm) -> None:
        """Stop a sandbox that is billed once it has been idle, and let go of one that has ended."""
        sandbox, since = warm.sandbox, time.time()
        limit = self._session.settings.idle_stop
        if limit is None or not sandbox.provider.billed or sandbox.record.machine.persistent:
            limit = float("inf")
        while warm.is_alive and time.time() - since < limit:
            await asyncio.sleep(min(5.0, limit / 10))
        if warm.is_alive:
            self._session.reporter.warn(
                f"Sandbox {sandbox.id} on {sandbox.label} was stopped after {format_duration(limit)} "
                "without a %%fabric cell. The next one starts another, without what earlier ones left there."
            )
        warm.watching = None
        with self._session.reporter.quietly():
            self._retire(warm)

    def _retire(self, warm: Warm) -> asyncio.Task[None]:
        del self._warm[warm.sandbox.target]
        return self._supervisor.in_background(self._end(warm))

    async def _end(self, warm: Warm) -> None:
        await cancel(warm.watching)
        await ending.retire(warm.sandbox)
