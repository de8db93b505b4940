"""Reaches what a sandbox left on its disk, after its processes or even its machine have ended."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator
from pathlib import Path

from fabric_kernel.errors import SandboxGoneError
from fabric_kernel.packages import Layers
from fabric_kernel.providers import Request
from fabric_kernel.providers.retry import with_retries
from fabric_kernel.sandbox.lifetime.record import Record
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.mounts import plan_local
from fabric_kernel.sandbox.parts import Parts
from fabric_kernel.sandbox.recorded import connected, machine_of
from fabric_kernel.sandbox.session import HostSession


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
            if not await _open_another_way(session, record):
                raise
            parts, cause = await connect(), str(error)
        yield LiveSandbox(parts), cause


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
        return provider.local or provider.disk_lasts
