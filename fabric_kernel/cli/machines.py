"""Gets a command line the sandbox to work in, whether or not its image has Python."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import AsyncIterator
from pathlib import Path

from fabric_kernel.commands.spec import Call
from fabric_kernel.config.folders import find_root
from fabric_kernel.config.options import split_target
from fabric_kernel.config.target import LOCAL_ISOLATED, Target
from fabric_kernel.config.values import WORKSPACE
from fabric_kernel.errors import NoPythonError, SandboxError, UsageError
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.bare import BareMachine
from fabric_kernel.sandbox.lifetime import ending
from fabric_kernel.sandbox.lifetime.claim import Claim
from fabric_kernel.sandbox.lifetime.record import Record, all_records, find_record
from fabric_kernel.sandbox.lifetime.release import visit
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.scratch import is_scratch
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.shell import in_shell
from fabric_kernel.sandbox.targets import check_provider_name

CommandRunner = LiveSandbox | BareMachine


def in_this_workspace(call: Call) -> list[Record]:
    """Those of `--provider`, if it is given. Oldest first."""
    session = call.session
    records = [
        record
        for record in all_records()
        if find_root(Path(record.project)) == session.root and not is_scratch(record.workspace)
    ]
    if not call.has("provider"):
        return records
    wanted = split_target(call["provider"])[0]
    if wanted != "ssh":
        target = session.project().resolve(wanted)
        check_provider_name(target.provider)
        wanted = target.label
    names = LOCAL_ISOLATED if wanted == "local" else {wanted}
    return [record for record in records if names & {record.target.provider, record.target.label}]


def chosen_record(call: Call) -> Record | None:
    """That of `--id`, else this workspace's newest."""
    if call.has("id"):
        return find_record(call["id"])
    usable = [each for each in in_this_workspace(call) if each.status != "starting" and not each.is_stray]
    return usable[-1] if usable else None


async def chosen_target(call: Call) -> Target:
    """That of `--provider`, else the one that a kernel would start on here."""
    if call.has("target") and call.has("provider"):
        raise UsageError("The target is given twice. Leave out --provider.")
    if typed := call.get("target") or call.get("provider"):
        name, flags = split_target(typed)
        return await call.session.resolve(name, [*flags, *call.options])
    return await call.session.starting_target(call.options)


@contextlib.asynccontextmanager
async def new_runner(session: HostSession, target: Target) -> AsyncIterator[tuple[Claim, CommandRunner]]:
    """It ends with the block, unless that has kept it."""
    async with startup.new_machine(session, target, needs_python=False) as claim:
        try:
            runner: CommandRunner = await startup.furnish(session, claim, kernel=False)
        except NoPythonError:
            if target.python or target.link:
                raise
            claim.record.update(destination=None, synced=False)
            runner = await _set_up_bare(session, claim)
    try:
        yield claim, runner
    finally:
        if isinstance(runner, LiveSandbox):
            await (ending.leave(runner) if claim.record.kept else ending.stop(runner))
        else:
            await (claim.let_go() if claim.record.kept else ending.discard_machine(claim))


@contextlib.asynccontextmanager
async def recorded_runner(session: HostSession, record: Record) -> AsyncIterator[CommandRunner]:
    if not record.is_bare:
        async with visit(session, record) as sandbox:
            if record.kept and not record.owner_lives:
                await sandbox.claim.lease_until(record.until)  # One that was paused wakes with a short lease.
            yield sandbox
            if not sandbox.provider.local:
                await sandbox.while_reachable(sandbox.sync())
        return
    async with startup.claim_on(session, record) as claim:
        await claim.provider.attach(record.machine)
        yield _bare(session, claim)


def _bare(session: HostSession, claim: Claim) -> BareMachine:
    record = claim.record
    env, _ = startup.environment_for(HostSession(Path(record.project), session.reporter), record.target)
    folder = posixpath.join(WORKSPACE, Path(record.folder).relative_to(record.workspace).as_posix())
    return BareMachine(claim, env, folder if claim.provider.local else "")


async def _set_up_bare(session: HostSession, claim: Claim) -> BareMachine:
    machine, target = _bare(session, claim), claim.record.target
    if not claim.provider.local:
        session.reporter.notice(f"{target.label} has no Python, so the workspace's files are not sent there.")
    for command in () if claim.provider.runs_setup else target.setup:
        session.reporter.progress(f"Running `{command}`")
        if code := await machine.run(in_shell(command), lambda stream, data: None):
            raise SandboxError(
                f"The setup command `{command}` failed with code {code}. Try it in `fabric shell`."
            )
    return machine
