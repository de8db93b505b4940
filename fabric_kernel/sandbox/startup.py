"""Makes a sandbox. A start that fails leaves nothing behind."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from fabric_kernel.common.requests import agent as agent_requests
from fabric_kernel.config.secrets import Secrets
from fabric_kernel.config.target import Target
from fabric_kernel.errors import (
    FabricError,
    SandboxError,
    TransientError,
    UnavailableError,
    UsageError,
)
from fabric_kernel.link import Destination
from fabric_kernel.packages import Layers
from fabric_kernel.providers import Machine, Provider, Request
from fabric_kernel.proxy.placeholders import placeholders
from fabric_kernel.sandbox.lifetime import ending
from fabric_kernel.sandbox.lifetime.inventory import note_use
from fabric_kernel.sandbox.lifetime.machine import ManagedMachine
from fabric_kernel.sandbox.lifetime.machine_folders import has_been_synced, project_path
from fabric_kernel.sandbox.lifetime.record import Record, new_id
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.mounts import plan_local
from fabric_kernel.sandbox.parts import Parts
from fabric_kernel.sandbox.phase import Phase
from fabric_kernel.sandbox.profile import apply_profile
from fabric_kernel.sandbox.runtime import ON_HOST
from fabric_kernel.sandbox.scratch import is_scratch
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.shell import in_shell, run_command
from fabric_kernel.sandbox.steps import SandboxStep
from fabric_kernel.sandbox.targets import open_provider
from fabric_kernel.sandbox.tasks import together
from fabric_kernel.workspace import Workspace
from fabric_kernel.workspace.same_folder import is_same_folder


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
            await machine.create(dataclasses.replace(request, mounts=mounts))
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
        return await furnish(session, machine, kernel=kernel, on_synced=on_synced)


async def furnish(
    session: HostSession,
    machine: ManagedMachine,
    *,
    kernel: bool,
    on_synced: Callable[[LiveSandbox], None] = lambda sandbox: None,
) -> LiveSandbox:
    """Give a new machine its agent, packages and files."""
    parts = Parts(session, machine)
    sandbox = LiveSandbox(parts)
    target = sandbox.target
    try:
        with session.step(SandboxStep.START_AGENT):
            await parts.link.open("for a kernel" if kernel and _is_plain(target) else "new")
        if parts.record.ttl_ends:
            await parts.end_at(parts.record.ttl_ends)
        env, secret = environment_for(session, target)
        await parts.link.call(
            agent_requests.configure, env=env, secret=secret, folder=sandbox.workspace.relative_folder
        )
        if target.dir and await is_same_folder(sandbox.workspace.root, parts.link):
            if target.link:
                raise UsageError("--dir is the project itself, so --link would change it. Use `ln -s` there.")
            parts.record.update(shares_folder=True)
        await parts.start_proxy()
        setup = () if parts.provider.runs_setup else target.setup
        waits = bool(setup or target.requirements)
        await together(
            _prepare_python(sandbox, parts, kernel=kernel and not waits),
            _send_files(parts, lambda: on_synced(sandbox)),
        )
        for command in setup:
            await _run_setup(parts, command)
        if target.requirements:
            await parts.packages.install_requirements(Path(target.requirements), sandbox.workspace.root)
        if waits and kernel:
            await sandbox.start_kernel()
        parts.update_phase()
    except BaseException as error:
        is_refused = isinstance(error, UsageError) or (target.exec and isinstance(error, TransientError))
        if is_refused and not parts.link.workspace:
            # The user's launcher or folder is no good. Clearing up would fail likewise, and leave a stray.
            machine.note_agent_ended()
        if sandbox.phase.is_in_use:
            parts.lifecycle.enter(Phase.STOPPING, SandboxError(f"Sandbox {sandbox.id} did not start."))
        await ending.stop_agent(parts)
        raise
    if target.is_limited and "network" not in parts.provider.options:
        session.reporter.notice(f"The --network list limits the proxy, not {target.label}'s own network.")
    if sandbox.is_persistent:
        session.reporter.notice(ending.stays_running(sandbox.id, target))
    return sandbox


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


def environment_for(session: HostSession, target: Target) -> tuple[dict[str, str], list[str]]:
    """The sandbox's variables, and the names of those that are the host's secrets."""
    secrets = Secrets(session.root)
    env = {each.name: secrets.require(each.name) if each.value is None else each.value for each in target.env}
    env = session.jupyter_environment | env | placeholders(target, secrets)
    return env, [each.name for each in target.env if each.value is None]


def _is_plain(target: Target) -> bool:
    """Whether its kernel's interpreter can be started before the sandbox has been set up."""
    return not (target.env or target.python or target.setup or target.requirements or target.needs_proxy)


async def _prepare_python(sandbox: LiveSandbox, parts: Parts, *, kernel: bool) -> None:
    session = sandbox.session
    await apply_profile(
        parts.link, sandbox.target, session.root, session.reporter, for_notebook=session.is_interactive
    )
    sandbox.python = await parts.packages.prepare()
    if kernel:
        await sandbox.start_kernel()


async def _send_files(parts: Parts, on_synced: Callable[[], None]) -> None:
    await parts.files.start()
    parts.record.update(synced=True)
    on_synced()
    await parts.update_git()


async def _run_setup(parts: Parts, command: str) -> None:
    said = b""

    def on_output(_: str, data: bytes) -> None:
        nonlocal said
        said = (said + data)[-600:]

    parts.session.reporter.progress(f"Running `{command}`")
    try:
        code = await run_command(parts.link, in_shell(command), on_output, cwd=parts.link.workspace)
    except FabricError as error:
        raise SandboxError(f"The setup command `{command}` could not run. {error}") from error
    if code:
        last_lines = " ".join(said.decode(errors="replace").strip().splitlines()[-6:])
        raise SandboxError(f"The setup command `{command}` failed with code {code}. {last_lines}".strip())
