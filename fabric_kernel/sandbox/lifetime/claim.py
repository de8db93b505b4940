"""This process's hold on one machine, with the three guards: a record, a lease and a watchdog."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import time
from typing import Any

from fabric_kernel.errors import ConflictError, FabricError
from fabric_kernel.providers import Machine, Provider, Request
from fabric_kernel.sandbox.lifetime.guard import Guard
from fabric_kernel.sandbox.lifetime.record import Record, all_records

LAST_WORDS = 60.0
"""How long a machine outlasts the time set for it, so that its last files can come home."""
_CLOCK_TICK = 2.0
_RENEW_TIMEOUT = 60.0


class Claim:
    """Without `own`, it is a visitor's: the sandbox's fate does not hang on this process.

    As a context manager, it lets go at the end of the block.
    """

    def __init__(self, record: Record, provider: Provider, lease: float) -> None:
        self.record, self.provider = record, provider
        self.lease_ends: float | None = None
        self.agent_ended = False
        # A laptop that is closed during a long cell renews nothing.
        self._lease = max(lease, record.target.keep_running or 0)
        self._guard: Guard | None = None
        self._renewing: asyncio.Task[None] | None = None
        self._renew_at = 0.0

    async def __aenter__(self) -> Claim:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.let_go()

    @property
    def machine(self) -> Machine:
        return self.record.machine

    @property
    def deadline(self) -> float | None:
        """When the sandbox ends whatever it is doing."""
        return min(filter(None, (self.record.until, self.machine.deadline)), default=None)

    @property
    def is_mine(self) -> bool:
        """False once another process has detached the sandbox, attached to it or stopped it."""
        return bool(self._guard and self.record.refresh() and self.record.guard == self._guard.name)

    def register(self) -> None:
        """Put a new sandbox on record, before anything is asked of its provider."""
        name = self.record.target.name
        for other in all_records() if name else ():
            if other.target.name == name and not other.is_stray:
                raise ConflictError(
                    f"The name '{name}' is taken by sandbox {other.id}. "
                    f"Go back to it with `%fabric attach {other.id}`, stop it, or choose another name."
                )
        self._guard = Guard(self.record.id)
        self.record.owner, self.record.owned_since = os.getpid(), time.time()
        self.record.guard = self._guard.name
        try:
            self.record.write()
        except OSError:
            self._guard.dismiss()
            self.record.remove()
            raise

    async def create(self, request: Request) -> None:
        machine = await self.provider.create(dataclasses.replace(request, lease=self._lease))
        self.record.update(machine=machine, status="running")
        self._start_renewing(first_in=self._lease / 3)

    def own(self, *, kept: bool) -> None:
        """Take over a sandbox that exists. Unless `kept`, it ends with this process."""
        until = self.record.until if kept else self.record.ttl_ends
        self._change_guard(owner=os.getpid(), owned_since=time.time(), kept=kept, until=until)
        self._start_renewing(first_in=0)

    async def keep(self, seconds: float | None) -> None:
        """Let the sandbox run on its own for this long, or with None until it is stopped, within its ttl."""
        wanted = None if seconds is None else time.time() + seconds
        until = min(filter(None, (wanted, self.record.ttl_ends)), default=None)
        if until:
            self._renew_at = time.time() + _RENEW_TIMEOUT  # A short lease must not follow the long one.
        await self.lease_until(until)
        self._change_guard(kept=True, until=until, owner=None)
        self._stop_renewing()

    async def lease_until(self, until: float | None) -> None:
        """For a sandbox whose lease no owner renews."""
        if until and self.provider.leased:
            await self.provider.renew(self.machine, max(until - time.time(), 0) + LAST_WORDS)

    def reattached(self) -> None:
        """The link is back, perhaps to a machine that was paused and now has a new lease and deadline."""
        self.record.store_machine()
        self._renew_at = 0.0

    def _change_guard(self, **changes: Any) -> None:
        """If the record can't be written, the earlier watchdog stays in charge."""
        guard = Guard(self.record.id)
        try:
            self.record.update(guard=guard.name, **changes)
        except OSError:
            guard.dismiss()
            self.record.refresh()
            raise
        earlier, self._guard = self._guard, guard
        if earlier:
            earlier.dismiss()

    async def pause(self) -> None:
        self._stop_renewing()
        await self.provider.pause(self.machine)
        self.record.update(status="paused")

    async def destroy(self, *, even_persistent: bool = False) -> None:
        """End the machine, then forget it. While anything may be left, the record stays."""
        self._stop_renewing()
        if even_persistent or not self.machine.persistent:
            await self.provider.destroy(self.machine)
        took_agent_along = self.provider.owns_machine and not self.machine.persistent
        if self.record.destination and not (self.agent_ended or took_agent_along):
            return
        await asyncio.to_thread(self.record.remove)
        if self._guard:
            self._guard.dismiss()

    async def let_go(self) -> None:
        """Leave what remains to the watchdog."""
        self._stop_renewing()
        if self.is_mine:
            with contextlib.suppress(OSError):
                self.record.update(owner=None)
        if self._guard:
            self._guard.hand_over()
        await self.provider.close()

    def _start_renewing(self, first_in: float) -> None:
        if self.provider.leased:
            self.lease_ends = time.time() + self._lease
            self._renew_at = time.time() + first_in
            self._renewing = asyncio.create_task(self._renew())

    def _stop_renewing(self) -> None:
        if self._renewing:
            self._renewing.cancel()
        self.lease_ends = None

    async def _renew(self) -> None:
        while True:
            # By the wall clock: the loop's own stands still while a laptop sleeps, and the lease does not.
            while (pause := self._renew_at - time.time()) > 0:
                await asyncio.sleep(min(pause, _CLOCK_TICK))
            with contextlib.suppress(FabricError, OSError):  # An unreadable record must not end the lease.
                if not self.is_mine:
                    return
            asked = time.time()
            left = self.record.until and self.record.until + LAST_WORDS - asked
            seconds = self._lease if left is None else left if self.record.kept else min(left, self._lease)
            self._renew_at = asked + self._lease / 3
            try:
                async with asyncio.timeout(_RENEW_TIMEOUT):
                    await self.provider.renew(self.machine, max(seconds, 1))
            except (FabricError, OSError):  # If it is gone, the link finds that too, and tells the user.
                self._renew_at = time.time() + min(self._lease / 10, 10)
            else:
                self.lease_ends = min(asked + seconds, self.machine.deadline or float("inf"))
                self.record.store_machine()
