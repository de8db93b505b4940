"""Makes a sandbox, or opens one that is on record. A start that fails leaves nothing behind."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from typing import Any

from fabric_kernel.common.requests import agent as agent_requests
from fabric_kernel.config.folders import find_root
from fabric_kernel.config.secrets import Secrets
from fabric_kernel.config.target import Target
from fabric_kernel.errors import (
    FabricError,
    NoPythonError,
    SandboxError,
    SandboxGoneError,
    TransientError,
    UnavailableError,
)
from fabric_kernel.link import Destination, Link
from fabric_kernel.packages import Layers
from fabric_kernel.packages.layers import ON_HOST_PYTHON
from fabric_kernel.providers import Machine, Provider, Request
from fabric_kernel.sandbox.lifetime import ending
from fabric_kernel.sandbox.lifetime.claim import Claim
from fabric_kernel.sandbox.lifetime.inventory import note_use
from fabric_kernel.sandbox.lifetime.record import Record, new_id
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.mounts import plan_local
from fabric_kernel.sandbox.runtime import ON_HOST
from fabric_kernel.sandbox.scratch import is_scratch
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.shell import in_shell, run_command
from fabric_kernel.sandbox.targets import open_provider
from fabric_kernel.sandbox.tasks import together
from fabric_kernel.workspace import Workspace

_UNATTENDED_SECONDS = 120.0

Launch = Coroutine[Any, Any, LiveSandbox]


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
    session: HostSession, target: Target, *, needs_python: bool = True, for_kernel: bool = False
) -> AsyncIterator[Claim]:
    """A machine that is on record, and is destroyed again if the block fails."""
    provider = check_target(session, target)
    workspace = session.workspace(on_host=target.provider in ON_HOST)
    if not provider.local:
        await workspace.check_sendable(target.link)
    record = _new_record(session, provider, workspace)
    claim = Claim(record, provider, session.settings.lease)
    claim.register()
    try:
        note_use(target, session.root)
        session.reporter.progress(f"Starting a sandbox on {target.label}")
        layers = Layers(target, session.root)
        mounts, destination = (
            await plan_local(target, workspace, layers, record.home / "private")
            if provider.local
            else (
                (),
                Destination(target.python or "", layer="" if is_scratch(workspace.root) else layers.name),
            )
        )
        first = destination.head_start(record.id) if for_kernel and _is_plain(target) else ""
        await claim.create(Request(record.id, mounts=mounts, needs_python=needs_python, head_start=first))
        record.update(destination=dataclasses.asdict(destination))
        yield claim
    except BaseException:
        await ending.discard_machine(claim)
        raise


async def create(session: HostSession, target: Target) -> LiveSandbox:
    """A new sandbox with the workspace and a running kernel. It ends with this process."""
    async with new_machine(session, target, for_kernel=True) as claim:
        return await furnish(session, claim)


def launch_ahead(session: HostSession) -> Launch | None:
    """Before there is an event loop, `create` the starting sandbox as far as its first process.

    A task must finish what it returns. With None, nothing has begun, and `create` can say what is wrong.
    """
    with contextlib.suppress(Exception):
        target = session.starting_wish()
        if target.provider in ON_HOST_PYTHON and _is_plain(target):
            (launch := create(session, target)).send(None)
            return launch
    return None


async def furnish(session: HostSession, claim: Claim, *, kernel: bool = True) -> LiveSandbox:
    """Give a new machine its agent, packages and files."""
    sandbox = _assemble(session, claim)
    target = sandbox.target
    try:
        await sandbox.link.open("for a kernel" if kernel and _is_plain(target) else "new")
        if target.ttl:
            await sandbox.end_at(sandbox.record.ttl_ends)
        env, secret = environment_for(session, target)
        await sandbox.link.call(
            agent_requests.configure, env=env, secret=secret, folder=sandbox.workspace.relative_folder
        )
        setup = () if sandbox.provider.runs_setup else target.setup
        await together(_prepare_python(sandbox, kernel=kernel and not setup), _send_files(sandbox))
        for command in setup:
            await _run_setup(sandbox, command)
        if setup and kernel:
            await sandbox.start_kernel()
    except BaseException as error:
        if target.exec and isinstance(error, TransientError) and not sandbox.link.workspace:
            # The user's launcher failed. Running it again to clear up would fail too, and leave a stray.
            claim.agent_ended = True
        await ending.stop_agent(sandbox)
        raise
    if sandbox.record.machine.persistent:
        session.reporter.notice(ending.stays_running(sandbox.record))
    return sandbox


async def reopen(session: HostSession, claim: Claim, *, revive: bool = False) -> LiveSandbox:
    """Connect to a sandbox that is on record, without its kernel.

    With `revive`, an agent that has died is started again, so that its files can still come home.
    """
    record = claim.record
    if record.is_bare:
        raise NoPythonError(f"Sandbox {record.id} has no Python. Use `fabric exec`, or choose another image.")
    if record.destination is None:
        raise SandboxGoneError(f"Sandbox {record.id} never finished starting.")
    sandbox = _assemble(session, claim)
    try:
        await _reach(sandbox, revive)
        if record.status == "paused":
            record.update(status="running")
        if record.synced:
            await sandbox.files.start()
    except BaseException:
        await sandbox.hang_up()
        raise
    return sandbox


async def _reach(sandbox: LiveSandbox, revive: bool) -> None:
    try:
        # Where nobody is there to interrupt, a silent network must not be waited for without end.
        async with asyncio.timeout(None if sandbox.session.reporter.can_ask else _UNATTENDED_SECONDS):
            await sandbox.provider.attach(sandbox.record.machine)
            sandbox.record.store_machine()
            await sandbox.link.open("again" if revive else "never")
    except TimeoutError:
        raise TransientError(f"Sandbox {sandbox.id} does not answer. Check the connection.") from None


def claim_on(session: HostSession, record: Record) -> Claim:
    """A visitor's claim, until `own` is called."""
    provider = open_provider(record.target, find_root(Path(record.project)), session.reporter)
    return Claim(record, provider, session.settings.lease)


async def attach(session: HostSession, record: Record, *, kept: bool = False) -> LiveSandbox:
    """Take over a sandbox and its kernel. Unless `kept`, it then ends with this process."""
    claim = claim_on(session, record)
    sandbox = None
    try:
        sandbox = await reopen(session, claim)
        sandbox.python = await sandbox.packages.prepare()
        if not kept:
            await sandbox.end_at(record.ttl_ends)
        await sandbox.start_kernel()
        claim.own(kept=kept)  # Last: from here on, a failure would end the sandbox.
    except BaseException as error:
        if sandbox:
            await sandbox.hang_up()
        await claim.let_go()
        if isinstance(error, SandboxGoneError):
            raise SandboxGoneError(f"Sandbox {record.id} is gone. {error} `fabric gc` forgets it.") from error
        raise
    return sandbox


def _new_record(session: HostSession, provider: Provider, workspace: Workspace) -> Record:
    sandbox_id, target = new_id(), provider.target
    record = Record(
        sandbox_id,
        target,
        Machine(sandbox_id),
        project=str(session.folder),
        workspace=str(workspace.root),
        folder=str(workspace.folder),
        untrusted=provider.isolated,
        notebook=session.notebook,
    )
    record.until = record.ttl_ends
    return record


def _assemble(session: HostSession, claim: Claim) -> LiveSandbox:
    record = claim.record
    assert record.destination is not None
    link = Link(
        claim.provider, record.machine, Destination(**record.destination), session.settings.link_timeout
    )
    workspace = session.workspace_at(Path(record.workspace), Path(record.folder))
    return LiveSandbox(session, claim, workspace, link, Layers(record.target, session.root))


def environment_for(session: HostSession, target: Target) -> tuple[dict[str, str], list[str]]:
    """The sandbox's variables, and the names of those that are the host's secrets."""
    secrets = Secrets(session.root)
    env = {each.name: secrets.require(each.name) if each.value is None else each.value for each in target.env}
    return env, [each.name for each in target.env if each.value is None]


def _is_plain(target: Target) -> bool:
    """Whether its kernel's interpreter can be started before the sandbox has been set up."""
    return not (target.env or target.python or target.setup)


async def _prepare_python(sandbox: LiveSandbox, *, kernel: bool) -> None:
    sandbox.python = await sandbox.packages.prepare()
    if kernel:
        await sandbox.start_kernel()


async def _send_files(sandbox: LiveSandbox) -> None:
    await sandbox.files.start()
    sandbox.record.update(synced=True)


async def _run_setup(sandbox: LiveSandbox, command: str) -> None:
    said = b""

    def on_output(_: str, data: bytes) -> None:
        nonlocal said
        said = (said + data)[-600:]

    sandbox.session.reporter.progress(f"Running `{command}`")
    try:
        code = await run_command(sandbox.link, in_shell(command), on_output, cwd=sandbox.link.workspace)
    except FabricError as error:
        raise SandboxError(f"The setup command `{command}` could not run. {error}") from error
    if code:
        last_lines = " ".join(said.decode(errors="replace").strip().splitlines()[-6:])
        raise SandboxError(f"The setup command `{command}` failed with code {code}. {last_lines}".strip())
