"""The sandboxes that `%%fabric` cells run in: one for each target, kept warm between such cells."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from fabric_kernel.config.log import explain
from fabric_kernel.config.target import Target
from fabric_kernel.reporter import format_duration
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Listener
from fabric_kernel.sandbox.runtime import Saved
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import Tasks, cancel
from fabric_kernel.supervisor.idle import IdleTimer, idle_limit

_MAX_TICK = 5.0


@dataclass(eq=False)
class WarmSandbox:
    sandbox: LiveSandbox
    cells: int = 0
    """How many cells have begun there."""
    inputs: set[str] = field(default_factory=set)
    """The variables there that are copies of the notebook's."""
    held: dict[str, Saved] = field(default_factory=dict)
    """By variable, the save that it last came in. The sandbox keeps that, so it need not be sent again."""
    has_catalog: bool = False
    watching: asyncio.Task[None] | None = None

    @property
    def is_overdue(self) -> bool:
        return self.sandbox.session.clock.now() >= (self.sandbox.deadline or float("inf"))

    @property
    def is_alive(self) -> bool:
        return self.sandbox.phase.is_in_use and self.sandbox.is_mine() and not self.is_overdue

    async def after_crash(self, cause: str) -> None:
        self.inputs.clear()
        self.sandbox.session.reporter.notice(
            f"{cause} That was on {self.sandbox.label}. This is a new one, without what earlier %%fabric "
            "cells left there."
        )

    async def hold(self, saved: Saved) -> None:
        earlier = {each["pin"]: each for each in self.held.values()}
        self.held |= dict.fromkeys(saved["carried"], saved)
        for pin in (earlier.keys() | {saved["pin"]}) - {each["pin"] for each in self.held.values()}:
            await self.sandbox.release(earlier.get(pin, saved))


class Bursts:
    def __init__(self, session: HostSession, relay: Listener, endings: Tasks) -> None:
        self._session, self._relay, self._endings = session, relay, endings
        self._tasks = Tasks(session.reporter)
        self._warm: dict[Target, WarmSandbox] = {}

    @contextlib.asynccontextmanager
    async def using(self, target: Target, *, python: bool, new: bool) -> AsyncIterator[WarmSandbox]:
        """The sandbox for `target`, with files synced before and after. `python` asks for a kernel too."""
        if warm := self._warm.get(target):
            await cancel(warm.watching)
            if not warm.is_alive:
                self._session.reporter.notice(
                    f"Sandbox {warm.sandbox.id} has ended, so this cell gets a new one."
                )
            if new or not warm.is_alive:
                await asyncio.wait([self._retire(warm, Reason.STOP)])
        warm = self._warm.get(target) or await self._start(target, python=python)
        sandbox = warm.sandbox
        try:
            await sandbox.while_reachable(sandbox.sync())
            if python:
                await sandbox.ready()
            try:
                yield warm
            finally:
                if sandbox.is_connected:
                    await sandbox.while_reachable(sandbox.sync())
        finally:
            if self._warm.get(target) is warm:
                warm.watching = self._tasks.start(self._watch(warm), f"Watching the time of {sandbox.id}")

    async def stop(self, sandbox_id: str | None = None, reason: Reason = Reason.STOP) -> list[str]:
        """End that sandbox if it is one of these, or all of them. Returns the ids of those that ended."""
        chosen = [warm for warm in self._warm.values() if sandbox_id in (None, warm.sandbox.id)]
        if chosen:
            await asyncio.wait([self._retire(warm, reason) for warm in chosen])
        return [warm.sandbox.id for warm in chosen]

    async def _start(self, target: Target, *, python: bool) -> WarmSandbox:
        sandbox = await startup.create(self._session, target, kernel=python)
        warm = self._warm[target] = WarmSandbox(sandbox)
        sandbox.listen(self._relay)
        sandbox.on_restart.subscribe(warm.after_crash)
        return warm

    async def _watch(self, warm: WarmSandbox) -> None:
        """Stop the sandbox once it is idle or its time is up, and let go of one that has ended."""
        sandbox, clock, reporter = warm.sandbox, self._session.clock, self._session.reporter
        timer, last_used = IdleTimer(sandbox), clock.now()
        while warm.is_alive:
            await clock.sleep(min(_MAX_TICK, (idle_limit(sandbox) or float("inf")) / 10))
            try:
                if await timer.is_due(last_used):
                    idle = format_duration(clock.now() - last_used)
                    reporter.warn(
                        f"Sandbox {sandbox.id} on {sandbox.label} was stopped after {idle} without a "
                        "%%fabric cell. The next one starts another, without what earlier ones left there."
                    )
                    break
            except Exception as error:  # Whatever it was, the bill must still be watched.
                reporter.warn(f"Sandbox {sandbox.id} may be at work, so it keeps running. {explain(error)}")
                timer.restart()
        warm.watching = None
        with reporter.quietly():
            self._retire(warm, Reason.IDLE)

    def _retire(self, warm: WarmSandbox, reason: Reason) -> asyncio.Task[None]:
        del self._warm[warm.sandbox.target]
        if warm.watching:
            warm.watching.cancel()
        ending = warm.sandbox.retire(Reason.TIME_LIMIT if warm.is_overdue else reason)
        return self._endings.start(ending, f"Stopping sandbox {warm.sandbox.id}")
