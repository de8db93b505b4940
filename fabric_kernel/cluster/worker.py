"""The life of one worker: its sandbox, and the Dask process in it."""

from __future__ import annotations

import asyncio
import dataclasses
import json
import os
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from fabric_kernel.cluster.relay import Relay
from fabric_kernel.cluster.scheduler import SchedulerLine
from fabric_kernel.common.requests import cluster as cluster_requests
from fabric_kernel.common.requests.cluster import WorkerSetup
from fabric_kernel.common.wire.commands import STDIN
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, SandboxError, UsageError
from fabric_kernel.reporter import printable
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.record import all_records
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import Tasks, cancel

_LAST_WORDS = 8000
_FALSE_STARTS = 5


class Hub(NamedTuple):
    """What all workers of a cluster share."""

    session: HostSession
    tasks: Tasks
    scheduler: SchedulerLine
    relay: Relay
    python: str
    """The notebook's version."""
    admit: Callable[[LiveSandbox], Awaitable[None]]
    """Makes a new sandbox fit to join."""


class Worker:
    """It starts at once. `setup` says what its process is told."""

    def __init__(
        self, hub: Hub, target: Target, turn: asyncio.Semaphore, setup: Callable[[LiveSandbox], WorkerSetup]
    ) -> None:
        self.sandbox: LiveSandbox | None = None
        self.arrival: asyncio.Future[FabricError | None] = asyncio.get_running_loop().create_future()
        """Done once it has joined or has ended. If it could not join, it holds why."""
        self.is_leaving = False
        """Its process is meant to end, and is not started again."""
        self.is_lost = False
        """It ended after it had joined, and nobody asked for that."""
        self._hub, self._target, self._turn, self._setup = hub, target, turn, setup
        self._ending: asyncio.Task[None] | None = None
        self.life = hub.tasks.start(self._live(), f"A worker on {target.label}")
        self.life.add_done_callback(lambda _: self._arrive(None))

    @property
    def id(self) -> str:
        return self.sandbox.id if self.sandbox else ""

    async def stop(self) -> None:
        """Cancelling the wait does not keep it from ending."""
        if not self.life.cancelling():
            self.life.cancel()
        await asyncio.wait([self.life])
        if self._ending:
            await asyncio.wait([self._ending])

    def _arrive(self, failure: FabricError | None) -> None:
        if not self.arrival.done():
            self.arrival.set_result(failure)

    async def _live(self) -> None:
        hub = self._hub
        try:
            async with self._turn:
                self.sandbox = sandbox = await _create_sandbox(hub.session, self._target, hub.python)
                await hub.admit(sandbox)
            await self._keep_running(sandbox)
        except FabricError as error:
            if not self.arrival.done():
                self._arrive(error)
            elif self.sandbox and not _was_stopped(self.sandbox):
                self.is_lost = True
                hub.session.reporter.warn(
                    f"Worker {self.id} on {self._target.label} is lost, and Dask does its work again. {error}"
                )
        finally:
            if self.sandbox:
                hub.scheduler.order("drop", self.id)
                self._ending = hub.tasks.start(self._end(self.sandbox), f"Stopping sandbox {self.id}")

    async def _end(self, sandbox: LiveSandbox) -> None:
        await self._hub.relay.remove(sandbox)
        await sandbox.retire(Reason.STOP)

    async def _keep_running(self, sandbox: LiveSandbox) -> None:
        scheduler, false_starts = self._hub.scheduler, 0
        while True:
            joining = asyncio.create_task(self._await_joining())
            try:
                crash = await self._run_process(sandbox)
                # A task can kill a process before the host has heard that it joined.
                false_starts = 0 if joining.done() else false_starts + 1
                if false_starts >= (_FALSE_STARTS if self.arrival.done() else 1):
                    raise SandboxError(
                        f"Dask's worker did not start on {sandbox.label}: it {crash or 'ended.'}"
                    )
            finally:
                await cancel(joining)
            if self.is_leaving or _was_stopped(sandbox):
                return
            if crash:
                self._hub.session.reporter.warn(
                    f"Worker {self.id} is started again, and Dask does its work again. It {crash}"
                )
            scheduler.order("drop", self.id)  # The new process has the same name.
            await scheduler.until(lambda: self.id not in scheduler.joined)

    async def _await_joining(self) -> None:
        scheduler = self._hub.scheduler
        await scheduler.until(lambda: self.id in scheduler.joined)
        self._arrive(None)

    async def _run_process(self, sandbox: LiveSandbox) -> str | None:
        """Returns how it failed, if it did. Cancelling kills it."""
        said = b""
        with sandbox.channel(cluster_requests.work) as channel:
            await channel.send(STDIN + json.dumps(self._setup(sandbox)).encode())
            channel.finish()
            async for message in channel:
                said = (said + message[1:])[-_LAST_WORDS:]
            code = await channel.result()
        if code == 128 + 9:
            return "was killed, perhaps for memory."
        # Dask wraps every failure in "Worker failed to start", after the traceback of the cause.
        cause = said.decode(errors="replace").partition("The above exception was the direct cause")[0]
        last_line = cause.strip().rpartition("\n")[2][:600]
        return printable(f"exited with code {code}. {last_line}".strip()) if code else None


def _was_stopped(sandbox: LiveSandbox) -> bool:
    """By its time limit, or by a `stop` or an `attach` in any process."""
    if sandbox.session.clock.now() >= (sandbox.deadline or float("inf")):
        return True
    record = next((each for each in all_records() if each.id == sandbox.id), None)
    return record is None or bool(record.ending) or record.owner != os.getpid()


async def _create_sandbox(session: HostSession, target: Target, python: str) -> LiveSandbox:
    """With the notebook's minor version of Python, since functions travel as bytecode."""
    sandbox = await startup.create(session, target, kernel=False)
    wanted, found = (".".join(version.split(".")[:2]) for version in (python, sandbox.python))
    if found == wanted:
        return sandbox
    await sandbox.discard()
    if target.python:
        raise UsageError(
            f"The notebook runs Python {wanted}, and {target.label} has {found}. "
            f"Dask needs the same: give --python {wanted}."
        )
    return await _create_sandbox(session, dataclasses.replace(target, python=wanted), python)
