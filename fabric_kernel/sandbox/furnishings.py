"""What a new machine needs to be a sandbox: its agent, packages, files and kernel."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from fabric_kernel.common.requests import agent as agent_requests
from fabric_kernel.config.target import Target
from fabric_kernel.errors import (
    FabricError,
    SandboxError,
    TransientError,
    UsageError,
)
from fabric_kernel.sandbox.environment import environment_for
from fabric_kernel.sandbox.lifetime import ending
from fabric_kernel.sandbox.lifetime.machine import ManagedMachine
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.parts import Parts
from fabric_kernel.sandbox.phase import Phase
from fabric_kernel.sandbox.profile import apply_profile
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.shell import in_shell, run_command
from fabric_kernel.sandbox.steps import SandboxStep
from fabric_kernel.sandbox.tasks import together
from fabric_kernel.workspace.same_folder import is_same_folder


async def furnish(
    session: HostSession,
    machine: ManagedMachine,
    *,
    kernel: bool,
    on_synced: Callable[[LiveSandbox], None] = lambda sandbox: None,
) -> LiveSandbox:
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
