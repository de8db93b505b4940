"""Visits, takes over or ends a sandbox from its record, in a process that did not make it."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from fabric_kernel.config.folders import find_root
from fabric_kernel.errors import FabricError, NoPythonError, SandboxGoneError, TransientError
from fabric_kernel.link.bootstrap import made_by_older_release
from fabric_kernel.sandbox.lifetime import ending
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.machine import ManagedMachine
from fabric_kernel.sandbox.lifetime.record import Record
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.parts import SYNC_ERRORS, Parts
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.targets import open_provider

_UNATTENDED_SECONDS = 120.0


def last_snapshot(sandbox_id: str) -> dict[str, Any]:
    """The manifest's fields for the variables of a sandbox that nobody was attached to."""
    return {"name": f"end-of-{sandbox_id}", "kind": "safety"}


def machine_of(session: HostSession, record: Record) -> ManagedMachine:
    """This process does not own it until it calls `take_over`."""
    provider = open_provider(record.target, find_root(Path(record.project)), session.reporter)
    return ManagedMachine(session, record, provider)


@contextlib.asynccontextmanager
async def connected(
    session: HostSession, record: Record, *, revive: bool = False, with_files: bool = True
) -> AsyncIterator[Parts]:
    """For `sandbox/` itself: the parts of a sandbox, without its kernel's messages."""
    async with machine_of(session, record) as machine:
        parts = await _connect(session, machine, revive=revive, with_files=with_files)
        try:
            yield parts
        finally:
            await parts.disconnect()


@contextlib.asynccontextmanager
async def visit(
    session: HostSession, record: Record, *, with_files: bool = True
) -> AsyncIterator[LiveSandbox]:
    """The sandbox, without becoming its owner or taking its kernel's messages."""
    async with connected(session, record, with_files=with_files) as parts:
        if record.kept and not record.owner_lives:
            await parts.machine.lease_until(record.until)  # One that was paused wakes with a short lease.
        if not (record.owner_lives or record.job):
            await parts.start_proxy()
        yield LiveSandbox(parts)


async def attach(session: HostSession, record: Record, *, kept: bool = False) -> LiveSandbox:
    """Take over a sandbox and its kernel. Unless `kept`, it then ends with this process."""
    record.check_is_no_job()
    machine, parts = machine_of(session, record), None
    try:
        parts = await _connect(session, machine)
        sandbox = LiveSandbox(parts)
        await parts.start_proxy()
        sandbox.python = await parts.packages.prepare()
        if not kept:
            await parts.end_at(record.ttl_ends)
        await sandbox.start_kernel()
        machine.take_over(kept=kept)  # Last: from here on, a failure would end the sandbox.
    except BaseException as error:
        await (parts.leave() if parts else machine.let_go())
        if isinstance(error, SandboxGoneError):
            raise SandboxGoneError(f"Sandbox {record.id} is gone. {error} `fabric gc` forgets it.") from error
        raise
    return sandbox


async def end_recorded(
    session: HostSession,
    record: Record,
    reason: Reason,
    *,
    delete_machine: bool = False,
    is_watchdog: bool = False,
) -> bool:
    """End a sandbox, or go on with its ending. Harmless if it is gone.

    Returns False if it was kept instead, because it has the only copy of some file.
    """
    record.check_is_no_job()
    snapshot = last_snapshot(record.id) if reason is Reason.TIME_LIMIT and record.kept else None
    if record.project_is_deleted():
        snapshot = None
    note = ending.plan_ending(record, reason, snapshot, delete_machine=delete_machine)
    async with machine_of(session, record) as machine:
        if parts := await _connect_to_end(session, machine, Reason(note["reason"])):
            if not is_watchdog:
                with contextlib.suppress(OSError):  # A full disk must not keep a bill running.
                    machine.take_over_ending(kept=False, ending=note)
            with contextlib.suppress(FabricError, OSError):  # Only exit handlers would miss it.
                await parts.start_proxy()
            await ending.end(parts, LiveSandbox(parts), note)
            return not record.kept
        machine.note_agent_ended()
        await machine.release(even_persistent=note["delete_machine"])
    return True


async def _connect_to_end(session: HostSession, machine: ManagedMachine, reason: Reason) -> Parts | None:
    """None if nothing there needs the agent, or if the provider or the machine says that it is gone."""
    record, is_local = machine.record, machine.provider.local
    if record.has_older_agent and (record.kept or not is_local):
        raise made_by_older_release(record.id)
    if record.has_older_agent or (machine.goes_whole and not record.synced):
        return None
    try:
        # A remote agent that has died is started again, so that its files can still come home.
        with_files = not is_local and os.path.isdir(record.workspace)
        return await _connect(session, machine, revive=not is_local, with_files=with_files)
    except SandboxGoneError:
        return None
    except NoPythonError:
        if record.synced and not is_local and reason is not Reason.FORCED:
            raise
        return None
    except (FabricError, OSError):
        if not (machine.goes_whole and (is_local or reason in (Reason.FORCED, Reason.DISCARD))):
            raise
        return None  # A local sandbox's files are at home already.


async def _connect(
    session: HostSession, machine: ManagedMachine, *, revive: bool = False, with_files: bool = True
) -> Parts:
    record = machine.record
    if record.has_older_agent:
        raise made_by_older_release(record.id)
    if record.is_bare:
        raise NoPythonError(f"Sandbox {record.id} has no Python. Use `fabric exec`, or choose another image.")
    if record.destination is None:
        raise SandboxGoneError(f"Sandbox {record.id} never finished starting.")
    parts = Parts(session, machine)
    try:
        await _open_link(parts, revive)
        if record.status == "paused":
            record.update(status="running")
        if record.synced and with_files:
            await _start_files(parts)
        parts.update_phase()
    except BaseException:
        await parts.disconnect()
        raise
    return parts


async def _open_link(parts: Parts, revive: bool) -> None:
    try:
        # Where nobody is there to interrupt, a silent network must not be waited for without end.
        async with asyncio.timeout(None if parts.session.reporter.can_ask else _UNATTENDED_SECONDS):
            await parts.provider.attach(parts.record.machine)
            parts.record.store_machine()
            await parts.link.open("again" if revive else "never")
    except TimeoutError:
        raise TransientError(f"Sandbox {parts.record.id} does not answer. Check the connection.") from None


async def _start_files(parts: Parts) -> None:
    """A fault of sync must not keep the user from a sandbox that holds their work."""
    try:
        await parts.files.start(resumed=True)
    except SYNC_ERRORS as error:
        if not parts.is_connected:
            raise
        parts.session.reporter.notice(f"The files of sandbox {parts.record.id} are not in sync. {error}")
