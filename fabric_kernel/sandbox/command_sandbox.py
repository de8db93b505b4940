"""Gets the command line a sandbox to run programs in, whether or not its image has Python."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import AsyncIterator
from pathlib import Path

from fabric_kernel.config.target import Target
from fabric_kernel.config.values import WORKSPACE
from fabric_kernel.errors import NoPythonError, SandboxError
from fabric_kernel.sandbox import recorded, startup
from fabric_kernel.sandbox.bare import BareSandbox
from fabric_kernel.sandbox.environment import environment_for
from fabric_kernel.sandbox.furnishings import furnish
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.machine import ManagedMachine
from fabric_kernel.sandbox.lifetime.record import Record
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.shell import in_shell

CommandSandbox = LiveSandbox | BareSandbox
"""Both have `id`, `run_command` and `keep`."""


@contextlib.asynccontextmanager
async def new_sandbox(session: HostSession, target: Target) -> AsyncIterator[CommandSandbox]:
    """It ends with the block, unless that has kept it."""
    async with startup.new_machine(session, target, needs_python=target.needs_proxy) as machine:
        try:
            sandbox: CommandSandbox = await furnish(session, machine, kernel=False)
        except NoPythonError:
            if target.python or target.link or target.needs_proxy:
                raise
            machine.record.update(destination=None, synced=False)
            sandbox = await _set_up_bare(session, machine)
    try:
        yield sandbox
    finally:
        if isinstance(sandbox, LiveSandbox):
            await (sandbox.leave() if sandbox.is_kept else sandbox.end(Reason.STOP))
        else:
            await (machine.let_go() if machine.record.kept else machine.discard())


@contextlib.asynccontextmanager
async def recorded_sandbox(session: HostSession, record: Record) -> AsyncIterator[CommandSandbox]:
    """It runs on after the block, and what the block wrote there has come home."""
    if not record.is_bare:
        async with recorded.visit(session, record) as sandbox:
            yield sandbox
            if not sandbox.is_local:
                await sandbox.while_reachable(sandbox.sync())
        return
    async with recorded.machine_of(session, record) as machine:
        await machine.provider.attach(record.machine)
        yield _bare(session, machine)


async def detach_recorded(session: HostSession, record: Record, seconds: float) -> None:
    """Leave a sandbox running for this long, whoever owns it now."""
    if record.is_bare:
        async with recorded.machine_of(session, record) as machine:
            await machine.keep(seconds)
    else:
        async with recorded.visit(session, record) as sandbox:
            await sandbox.detach(seconds)


def _bare(session: HostSession, machine: ManagedMachine) -> BareSandbox:
    record = machine.record
    env, _ = environment_for(HostSession(Path(record.project), session.reporter), record.target)
    folder = posixpath.join(WORKSPACE, Path(record.folder).relative_to(record.workspace).as_posix())
    return BareSandbox(machine, env, folder if machine.provider.local else "")


async def _set_up_bare(session: HostSession, machine: ManagedMachine) -> BareSandbox:
    sandbox, target = _bare(session, machine), machine.record.target
    if not machine.provider.local:
        session.reporter.notice(f"{target.label} has no Python, so the workspace's files are not sent there.")
    for command in () if machine.provider.runs_setup else target.setup:
        session.reporter.progress(f"Running `{command}`")
        if code := await sandbox.run_command(in_shell(command), lambda stream, data: None):
            raise SandboxError(
                f"The setup command `{command}` failed with code {code}. Try it in `fabric shell`."
            )
    return sandbox
