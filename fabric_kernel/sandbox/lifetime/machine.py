"""A machine on record, with what keeps it from being left running: its record, lease and watchdog."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import time
from typing import Any

from filelock import BaseFileLock

from fabric_kernel.config.log import log
from fabric_kernel.config.target import Target
from fabric_kernel.errors import ConflictError, FabricError
from fabric_kernel.link import Destination
from fabric_kernel.providers import Provider, Request
from fabric_kernel.providers.registry import load_provider
from fabric_kernel.sandbox.lifetime.record import Record, all_records
from fabric_kernel.sandbox.lifetime.waiting_watchdog import WaitingWatchdog
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.steps import SandboxStep
from fabric_kernel.sandbox.tasks import Tasks

GRACE_SECONDS = 60.0
"""How long a machine outlasts the time set for it, so that its ending can begin."""
_CLOCK_TICK = 2.0
_RENEW_TIMEOUT = 60.0
_BILLED_SECONDS = 3600.0
_FREE_SECONDS = 24 * 3600.0


def time_when_detached(target: Target) -> float:
    """How many seconds a detached sandbox runs by default: few where it is billed."""
    billed = load_provider(target.provider).billed
    return target.keep_running or (_BILLED_SECONDS if billed else _FREE_SECONDS)


class ManagedMachine:
    """Unless this process created or took over the sandbox, exiting leaves it running.

    As a context manager, it calls `let_go` at the end of the block.
    """

    def __init__(self, session: HostSession, record: Record, provider: Provider) -> None:
        self.record, self.provider = record, provider
        self.lease_ends: float | None = None
        self._session, self._clock = session, session.clock
        # A laptop that is closed during a long cell renews nothing.
        self._lease = max(session.settings.lease, record.target.keep_running or 0)
        self._watchdog: WaitingWatchdog | None = None
        self._owner_lock: BaseFileLock | None = None
        self._tasks = Tasks(session.reporter)
        self._renewing: asyncio.Task[None] | None = None
        self._renew_at = 0.0
        self._has_no_agent = False

    async def __aenter__(self) -> ManagedMachine:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.let_go()

    @property
    def deadline(self) -> float | None:
        """The Unix time at which the sandbox ends, whatever it is doing."""
        return min(filter(None, (self.record.until, self.record.machine.deadline)), default=None)

    @property
    def goes_whole(self) -> bool:
        """Whether releasing the machine ends all its processes."""
        return self.provider.owns_machine and not self.record.machine.persistent

    @property
    def disk_lasts(self) -> bool:
        return self.provider.disk_lasts or self.record.machine.persistent

    def is_mine(self) -> bool:
        """Reads the record. False once another process has detached, attached to or stopped the sandbox."""
        return bool(self._watchdog and self.record.refresh() and self.record.guard == self._watchdog.name)

    def register(self) -> None:
        """Put a new sandbox on record, before anything is asked of its provider."""
        name = self.record.target.name
        for other in all_records() if name else ():
            if other.target.name == name and not other.is_stray:
                raise ConflictError(
                    f"The name '{name}' is taken by sandbox {other.id}. "
                    f"Go back to it with `%fabric attach {other.id}`, stop it, or choose another name."
                )
        self._watchdog = WaitingWatchdog(self.record.id)
        self.record.owner, self.record.guard = os.getpid(), self._watchdog.name
        try:
            self._owner_lock = self.record.lock_as_owner(self._watchdog.name)
            self.record.write()
        except OSError:
            self._watchdog.dismiss()
            self._unlock()
            self.record.remove()
            raise

    async def create(self, request: Request, destination: Destination | None = None) -> None:
        with self._session.step(SandboxStep.CREATE_MACHINE):
            machine = await self.provider.create(dataclasses.replace(request, lease=self._lease))
        self.record.update(
            machine=machine,
            status="running",
            until=machine.ttl_ends or self.record.until,
            destination=destination and dataclasses.asdict(destination),
        )
        self._start_renewing(first_in=self._lease / 3)

    def take_over(self, *, kept: bool) -> None:
        """Become the owner of a sandbox that exists. Unless `kept`, it then ends with this process."""
        until = self.record.until if kept else self.record.ttl_ends
        self._replace_watchdog(owner=os.getpid(), kept=kept, until=until, ending=None)
        self._start_renewing(first_in=0)

    def take_over_ending(self, **changes: Any) -> None:
        """Make other processes stand down while this one ends the sandbox. Its own watchdog backs it up."""
        self._replace_watchdog(owner=os.getpid(), **changes)

    async def keep(self, seconds: float | None) -> None:
        """Let the sandbox run on its own for this long, or with None until it is stopped, within its ttl."""
        wanted = None if seconds is None else self._clock.now() + seconds
        until = min(filter(None, (wanted, self.record.ttl_ends)), default=None)
        if until:
            self._renew_at = self._clock.now() + _RENEW_TIMEOUT  # A short lease must not follow the long one.
        await self.lease_until(until)
        self._replace_watchdog(kept=True, until=until, owner=None, ending=None)
        self._stop_renewing()

    async def give_to_job(self, job: str, until: float | None) -> None:
        """It then has neither an owner nor a watchdog: the job's record has those."""
        self._stop_renewing()
        await self.lease_until(until)
        self.record.update(job=job, kept=True, until=until, owner=None, guard="")
        self._unlock()
        if self._watchdog:
            self._watchdog.dismiss()

    async def lease_for_keeping(self) -> float | None:
        """For a new sandbox that is to outlive this process. Returns when it ends: None is when stopped."""
        costs = self.provider.billed or self.provider.leased
        until = self.record.ttl_ends or (self._clock.now() + _BILLED_SECONDS if costs else None)
        await self.lease_until(until)
        return until

    async def lease_until(self, until: float | None) -> None:
        """Set the lease of a sandbox that no owner renews."""
        if until and self.provider.leased:
            await self.provider.renew(self.record.machine, max(until - self._clock.now(), 0) + GRACE_SECONDS)

    def reattached(self) -> None:
        """The link is back, perhaps to a machine that was paused and now has a new lease and deadline."""
        self.record.store_machine()
        self._renew_at = 0.0

    def note_agent_ended(self) -> None:
        """No process of Fabric's is left there, so a machine that stays needs no further visit."""
        self._has_no_agent = True

    async def pause(self) -> None:
        self._stop_renewing()
        await self.provider.pause(self.record.machine)
        self.record.update(status="paused")

    async def release(self, *, even_persistent: bool = False) -> None:
        """End the machine, then remove its record. While anything may be left, the record stays."""
        self._stop_renewing()
        with self._session.step(SandboxStep.RELEASE_MACHINE):
            if even_persistent or not self.record.machine.persistent:
                await self.provider.destroy(self.record.machine)
            if self.record.destination and not (self._has_no_agent or self.goes_whole):
                return
            self._unlock()
            await asyncio.to_thread(self.record.remove)
        if self._watchdog:
            self._watchdog.dismiss()

    async def discard(self) -> None:
        """Release a machine that holds none of the user's work. What fails is left to the watchdog."""
        try:
            await self.release()
        except (FabricError, OSError) as error:
            log.debug("%s: left to the watchdog after %s", self.record.id, type(error).__name__)
        finally:
            await self.let_go()

    async def let_go(self) -> None:
        """Stop being the owner, and leave what remains to the watchdog."""
        self._stop_renewing()
        self._unlock()
        if self._watchdog:
            self._watchdog.start()
        await self.provider.close()

    def _replace_watchdog(self, *, owner: int | None, **changes: Any) -> None:
        """If the record can't be written, the earlier watchdog stays in charge."""
        watchdog, lock = WaitingWatchdog(self.record.id), None
        try:
            lock = self.record.lock_as_owner(watchdog.name) if owner else None
            self.record.update(guard=watchdog.name, owner=owner, **changes)
        except OSError:
            watchdog.dismiss()
            if lock:
                lock.release()
            self.record.refresh()
            raise
        self._unlock()
        earlier, self._watchdog, self._owner_lock = self._watchdog, watchdog, lock
        if earlier:
            earlier.dismiss()

    def _unlock(self) -> None:
        if self._owner_lock:
            self._owner_lock.release()
        self._owner_lock = None

    def _start_renewing(self, first_in: float) -> None:
        if self.provider.leased:
            self.lease_ends = self._clock.now() + self._lease
            self._renew_at = self._clock.now() + first_in
            self._renewing = self._tasks.start(self._renew(), f"Renewing the lease of {self.record.id}")

    def _stop_renewing(self) -> None:
        if self._renewing:
            self._renewing.cancel()
        self.lease_ends = None

    async def _renew(self) -> None:
        while True:
            # In short sleeps: a sleep stands still while a laptop is closed, and the lease does not.
            while (pause := self._renew_at - self._clock.now()) > 0:
                await self._clock.sleep(min(pause, _CLOCK_TICK))
            if self._has_another_owner():
                return
            try:
                await self._renew_once()
            except Exception as error:
                # If the machine is gone, the link finds that too, and tells the user.
                if not isinstance(error, FabricError | OSError):
                    log.exception("Renewing the lease of %s failed", self.record.id)
                self._renew_at = self._clock.now() + min(self._lease / 10, 10)

    def _has_another_owner(self) -> bool:
        try:
            return not self.is_mine()
        except (FabricError, OSError):
            return False  # An unreadable record must not end the lease.

    async def _renew_once(self) -> None:
        record, asked, began = self.record, self._clock.now(), time.monotonic()
        left = record.until and max(record.until - asked, 0) + GRACE_SECONDS
        seconds = self._lease if left is None else left if record.kept else min(left, self._lease)
        self._renew_at = asked + self._lease / 3
        async with asyncio.timeout(_RENEW_TIMEOUT):
            await self.provider.renew(record.machine, seconds)
        log.debug("%s: leased for %.0f s in %.0f ms", record.id, seconds, (time.monotonic() - began) * 1000)
        self.lease_ends = min(asked + seconds, record.machine.deadline or float("inf"))
        record.store_machine()
