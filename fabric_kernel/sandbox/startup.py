"""Makes a sandbox. A start that fails leaves nothing behind."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fabric_kernel.config.target import Target
from fabric_kernel.errors import (
    UnavailableError,
)
from fabric_kernel.link import Destination
from fabric_kernel.packages import Layers
from fabric_kernel.providers import Machine, Provider, Request
from fabric_kernel.sandbox.environment import environment_for
from fabric_kernel.sandbox.lifetime.inventory import note_use
from fabric_kernel.sandbox.lifetime.machine import ManagedMachine
from fabric_kernel.sandbox.lifetime.machine_folders import has_been_synced, project_path
from fabric_kernel.sandbox.lifetime.record import Record, new_id
from fabric_kernel.sandbox.mounts import plan_local
from fabric_kernel.sandbox.runtime import ON_HOST
from fabric_kernel.sandbox.scratch import is_scratch
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.targets import open_provider
from fabric_kernel.workspace import Workspace

if TYPE_CHECKING:
    from fabric_kernel.sandbox.live import LiveSandbox


def check_target(session: HostSession, target: Target) -> Provider:
    """Refuse what can be refused without asking anyone."""
    provider = open_provider(target, session.root, session.reporter)
    provider.check_options()
    if problem := provider.why_unusable():
        raise UnavailableError(problem)
    environment_for(session, target)
    return provider


@contextlib.asynccontextmanager
async def new_machine(
    session: HostSession,
    target: Target,
    *,
    needs_python: bool = True,
    sandbox_id: str | None = None,
    is_job: bool = False,
) -> AsyncIterator[ManagedMachine]:
    """A machine that is on record, and is destroyed again if the block fails."""
    provider = check_target(session, target)
    workspace = session.workspace(on_host=target.provider in ON_HOST)
    is_shared = provider.local or (target.dir and Path(os.path.expanduser(target.dir)) == workspace.root)
    # Sync checks the limits too, so a return to a server need not wait for two scans.
    if not (is_shared or (provider.disk_lasts and has_been_synced(workspace.root, target))):
        await workspace.check_sendable(target.link)
    if target.requirements:
        from fabric_kernel.packages.requirements import read_requirements

        await asyncio.to_thread(read_requirements, Path(target.requirements), workspace.root)
    record = _new_record(session, provider, workspace, sandbox_id or new_id())
    machine = ManagedMachine(session, record, provider)
    machine.register()
    try:
        note_use(target, session.root)
        session.reporter.progress(f"Starting a sandbox on {target.label}")
        layers = Layers(target, session.root)
        request = Request(record.id, needs_python=needs_python, is_job=is_job)
        if provider.local:
            mounts, destination = await plan_local(target, workspace, layers, record.home / "private")
            await machine.create(dataclasses.replace(request, mounts=mounts), destination)
        else:
            await machine.create(request)
            destination = Destination(
                target.python or "",
                layer="" if is_scratch(workspace.root) else layers.name,
                project=project_path(target, workspace.root),
                temporary_disk=not machine.disk_lasts,
            )
            record.update(destination=dataclasses.asdict(destination))
        yield machine
    except BaseException:
        await machine.discard()
        raise


async def create(
    session: HostSession,
    target: Target,
    *,
    kernel: bool = True,
    sandbox_id: str | None = None,
    is_job: bool = False,
    on_synced: Callable[[LiveSandbox], None] = lambda sandbox: None,
) -> LiveSandbox:
    """A new sandbox with the workspace. It ends with this process.

    Without `kernel`, its kernel is started only by its first cell. `on_synced` is called once it has the
    files, while its kernel may still be starting.
    """
    async with new_machine(session, target, sandbox_id=sandbox_id, is_job=is_job) as machine:
        from fabric_kernel.sandbox.furnishings import furnish  # A kernel launches its first machine sooner.

        return await furnish(session, machine, kernel=kernel, on_synced=on_synced)


def _new_record(session: HostSession, provider: Provider, workspace: Workspace, sandbox_id: str) -> Record:
    target = provider.target
    record = Record(
        sandbox_id,
        target,
        Machine(sandbox_id),
        project=str(session.folder),
        workspace=str(workspace.root),
        folder=str(workspace.folder),
        untrusted=provider.isolated,
        notebook=session.notebook,
        created=session.clock.now(),
        workspace_device=workspace.root.stat().st_dev,
    )
    record.until = record.ttl_ends
    return record
