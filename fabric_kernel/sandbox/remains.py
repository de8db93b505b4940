"""Reaches what a sandbox left on its disk, after its processes or even its machine have ended."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from fabric_kernel.common.files.stamps import Stamp, parse_stamp
from fabric_kernel.common.requests import job as job_requests
from fabric_kernel.errors import SandboxGoneError, TransientError
from fabric_kernel.link import Destination, Link
from fabric_kernel.link.answers import checked
from fabric_kernel.packages import Layers
from fabric_kernel.providers import Provider, Request
from fabric_kernel.providers.registry import load_provider
from fabric_kernel.providers.retry import with_retries
from fabric_kernel.sandbox.lifetime.machine_folders import state_folder_for
from fabric_kernel.sandbox.lifetime.record import Record
from fabric_kernel.sandbox.lifetime.unowned import COLLECTION_SECONDS
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.mounts import plan_local
from fabric_kernel.sandbox.parts import Parts
from fabric_kernel.sandbox.recorded import connected, machine_of
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.workspace.ledger import Ledger, Synced


@contextlib.asynccontextmanager
async def visit_remains(session: HostSession, record: Record) -> AsyncIterator[tuple[LiveSandbox, str]]:
    """The sandbox, with a new agent if need be, and why its machine was gone, if it was.

    The caller must end it. Raises `SandboxGoneError` if the disk is gone too.
    """
    async with contextlib.AsyncExitStack() as stack:

        async def connect() -> Parts:
            with_files = os.path.isdir(record.workspace)
            return await stack.enter_async_context(
                connected(session, record, revive=True, with_files=with_files)
            )

        try:
            # A machine that is just ending, as a Slurm job does after its agent, is gone at the next try.
            parts, cause = await with_retries(connect, delays=[1.0]), ""
        except SandboxGoneError as error:
            is_leased = load_provider(record.target.provider).leased
            with _as_passing() if is_leased else contextlib.nullcontext():
                another = await _open_another_way(session, record) and await connect()
            if not another:
                raise
            parts, cause = another, str(error)
        with _as_passing():
            yield LiveSandbox(parts), cause


@contextlib.contextmanager
def _as_passing() -> Iterator[None]:
    """A machine that ends during a visit may leave its disk. Only the start of the next one can tell."""
    try:
        yield
    except SandboxGoneError as error:
        raise TransientError(f"{error} That was while its results were coming home. Try again.") from error


async def _open_another_way(session: HostSession, record: Record) -> bool:
    async with machine_of(session, record) as machine:
        provider = machine.provider
        if provider.local and record.project_is_deleted():
            return False
        if provider.local:  # Its folders are on this computer, which has restarted.
            await provider.destroy(record.machine)
            workspace = session.workspace_at(Path(record.workspace), Path(record.folder))
            layers = Layers(record.target, session.root)
            mounts, _ = await plan_local(record.target, workspace, layers, record.home / "private")
            record.update(machine=await provider.create(Request(record.id, mounts=mounts)))
        elif provider.disk_lasts:
            way, to_disk = provider.way_to_disk(record.machine)
            target = dataclasses.replace(record.target, provider=way.provider, exec=way.exec)
            record.update(target=target, machine=to_disk)
        else:
            return bool(record.job) and await _start_again(session, record, provider)
        return True


async def _start_again(session: HostSession, record: Record, provider: Provider) -> bool:
    """The record changes last, so that a try which is cut short begins anew."""
    if (machine := await provider.start_again(record.machine)) is None:
        return False
    await provider.renew(machine, COLLECTION_SECONDS)
    is_there = True
    if parking := provider.parking(machine):
        assert record.destination
        link = Link(provider, machine, Destination(**record.destination), session.settings.link_timeout)
        try:
            await link.open("again")
            is_there = await _unpark(link, record, parking["folder"])
        finally:
            await link.close()
    record.update(machine=machine)
    return is_there


async def _unpark(link: Link, record: Record, folder: str) -> bool:
    """Every file has a new stamp there. Unless the ledger learns them, all would count as the job's work."""
    ledger = Ledger(state_folder_for(record, link))
    # An earlier try may have synced with a machine that has ended since, and the volume has none of that.
    as_parked = Ledger(ledger.folder / "as-parked")
    async with ledger.locked(), as_parked.locked():
        if not as_parked.facts:
            as_parked.update(dict(ledger.synced), is_whole=True)
        entries: dict[str, Synced | None] = dict.fromkeys(ledger.synced) | as_parked.synced
        with link.channel(job_requests.unpark, folder=folder) as channel:
            while (page := await channel.receive_json()) is not None:
                for path, *stamps in checked(page, list[tuple[str, Any, Any]]):
                    before, now = map(parse_stamp, stamps)
                    if before and now and (synced := entries.get(path)):
                        entries[path] = _after_parking(synced, before, now)
            if (identity := await channel.result()) is None:
                return False
        ledger.update(entries, machine=identity[:100])
    return True


def _after_parking(synced: Synced, before: Stamp, now: Stamp) -> Synced | None:
    if synced.sandbox == before:
        return synced._replace(sandbox=now)
    # If the host sent a version after the copy was made, the two sides are compared afresh.
    return None if synced.sandbox.changed > before.changed else synced
