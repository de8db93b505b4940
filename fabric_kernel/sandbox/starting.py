"""Makes a sandbox, or opens one that is on record. A start that fails leaves nothing behind."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from typing import Any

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
from fabric_kernel.sandbox import ending
from fabric_kernel.sandbox.box import Box
from fabric_kernel.sandbox.choosing import open_provider
from fabric_kernel.sandbox.claim import Claim
from fabric_kernel.sandbox.inventory import note_use
from fabric_kernel.sandbox.mounts import plan_local
from fabric_kernel.sandbox.place import ON_HOST
from fabric_kernel.sandbox.records import Record, new_id
from fabric_kernel.sandbox.scratch import is_scratch
from fabric_kernel.sandbox.shell import in_shell, run_command
from fabric_kernel.sandbox.site import Site
from fabric_kernel.sandbox.tasks import together
from fabric_kernel.workspace import Workspace

_UNATTENDED_SECONDS = 120.0

Launch = Coroutine[Any, Any, Box]


def check_target(site: Site, target: Target) -> Provider:
    """Refuse what can be refused without asking anyone."""
    provider = open_provider(target, site.root, site.reporter)
    provider.check_options()
    if problem := provider.why_unusable():
        raise UnavailableError(problem)
    environment_for(site, target)
    return provider


@contextlib.asynccontextmanager
async def new_machine(
    site: Site, target: Target, *, needs_python: bool = True, for_kernel: bool = False
) -> AsyncIterator[Claim]:
    """A machine that is on record, and is destroyed again if the block fails."""
    provider = check_target(site, target)
    workspace = site.workspace(on_host=target.provider in ON_HOST)
    if not provider.local:
        await workspace.check_sendable(target.link)
    record = _new_record(site, provider, workspace)
    claim = Claim(record, provider, site.settings.lease)
    claim.register()
    try:
        note_use(target, site.root)
        site.reporter.progress(f"Starting a sandbox on {target.label}")
        layers = Layers(target, site.root)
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


async def create(site: Site, target: Target) -> Box:
    """A new sandbox with the workspace and a running kernel. It ends with this process."""
    async with new_machine(site, target, for_kernel=True) as claim:
        return await furnish(site, claim)


def launch_ahead(site: Site) -> Launch | None:
    """Before there is an event loop, `create` the starting sandbox as far as its first process.

    A task must finish what it returns. With None, nothing has begun, and `create` can say what is wrong.
    """
    with contextlib.suppress(Exception):
        target = site.starting_wish()
        if target.provider in ON_HOST_PYTHON and _is_plain(target):
            (launch := create(site, target)).send(None)
            return launch
    return None


async def furnish(site: Site, claim: Claim, *, kernel: bool = True) -> Box:
    """Give a new machine its agent, packages and files."""
    box = _assemble(site, claim)
    target = box.target
    try:
        await box.link.open("for a kernel" if kernel and _is_plain(target) else "new")
        if target.ttl:
            await box.end_at(box.record.ttl_ends)
        env, secret = environment_for(site, target)
        await box.link.call("agent.configure", env=env, secret=secret, folder=box.workspace.relative_folder)
        setup = () if box.provider.runs_setup else target.setup
        await together(_prepare_python(box, kernel=kernel and not setup), _send_files(box))
        for command in setup:
            await _run_setup(box, command)
        if setup and kernel:
            await box.start_kernel()
    except BaseException as error:
        if target.exec and isinstance(error, TransientError) and not box.link.workspace:
            # The user's launcher failed. Running it again to clear up would fail too, and leave a stray.
            claim.agent_ended = True
        await ending.stop_agent(box)
        raise
    if box.record.machine.persistent:
        site.reporter.notice(ending.stays_running(box.record))
    return box


async def reopen(site: Site, claim: Claim, *, revive: bool = False) -> Box:
    """Connect to a sandbox that is on record, without its kernel.

    With `revive`, an agent that has died is started again, so that its files can still come home.
    """
    record = claim.record
    if record.is_bare:
        raise NoPythonError(f"Sandbox {record.id} has no Python. Use `fabric exec`, or choose another image.")
    if record.destination is None:
        raise SandboxGoneError(f"Sandbox {record.id} never finished starting.")
    box = _assemble(site, claim)
    try:
        await _reach(box, revive)
        if record.status == "paused":
            record.update(status="running")
        if record.synced:
            await box.files.start()
    except BaseException:
        await box.hang_up()
        raise
    return box


async def _reach(box: Box, revive: bool) -> None:
    try:
        # Where nobody is there to interrupt, a silent network must not be waited for without end.
        async with asyncio.timeout(None if box.site.reporter.can_ask else _UNATTENDED_SECONDS):
            await box.provider.attach(box.record.machine)
            box.record.store_machine()
            await box.link.open("again" if revive else "never")
    except TimeoutError:
        raise TransientError(f"Sandbox {box.id} does not answer. Check the connection.") from None


def claim_on(site: Site, record: Record) -> Claim:
    """A visitor's claim, until `own` is called."""
    provider = open_provider(record.target, find_root(Path(record.project)), site.reporter)
    return Claim(record, provider, site.settings.lease)


async def attach(site: Site, record: Record, *, kept: bool = False) -> Box:
    """Take over a sandbox and its kernel. Unless `kept`, it then ends with this process."""
    claim = claim_on(site, record)
    box = None
    try:
        box = await reopen(site, claim)
        box.python = await box.packages.prepare()
        if not kept:
            await box.end_at(record.ttl_ends)
        await box.start_kernel()
        claim.own(kept=kept)  # Last: from here on, a failure would end the sandbox.
    except BaseException as error:
        if box:
            await box.hang_up()
        await claim.let_go()
        if isinstance(error, SandboxGoneError):
            raise SandboxGoneError(f"Sandbox {record.id} is gone. {error} `fabric gc` forgets it.") from error
        raise
    return box


def _new_record(site: Site, provider: Provider, workspace: Workspace) -> Record:
    sandbox_id, target = new_id(), provider.target
    record = Record(
        sandbox_id,
        target,
        Machine(sandbox_id),
        project=str(site.folder),
        workspace=str(workspace.root),
        folder=str(workspace.folder),
        untrusted=provider.isolated,
        notebook=site.notebook,
    )
    record.until = record.ttl_ends
    return record


def _assemble(site: Site, claim: Claim) -> Box:
    record = claim.record
    assert record.destination is not None
    link = Link(claim.provider, record.machine, Destination(**record.destination), site.settings.link_timeout)
    workspace = site.workspace_at(Path(record.workspace), Path(record.folder))
    return Box(site, claim, workspace, link, Layers(record.target, site.root))


def environment_for(site: Site, target: Target) -> tuple[dict[str, str], list[str]]:
    """The sandbox's variables, and the names of those that are the host's secrets."""
    secrets = Secrets(site.root)
    env = {each.name: secrets.require(each.name) if each.value is None else each.value for each in target.env}
    return env, [each.name for each in target.env if each.value is None]


def _is_plain(target: Target) -> bool:
    """Whether its kernel's interpreter can be started before the sandbox has been set up."""
    return not (target.env or target.python or target.setup)


async def _prepare_python(box: Box, *, kernel: bool) -> None:
    box.python = await box.packages.prepare()
    if kernel:
        await box.start_kernel()


async def _send_files(box: Box) -> None:
    await box.files.start()
    box.record.update(synced=True)


async def _run_setup(box: Box, command: str) -> None:
    said = b""

    def on_output(_: str, data: bytes) -> None:
        nonlocal said
        said = (said + data)[-600:]

    box.site.reporter.progress(f"Running `{command}`")
    try:
        code = await run_command(box.link, in_shell(command), on_output, cwd=box.link.workspace)
    except FabricError as error:
        raise SandboxError(f"The setup command `{command}` could not run. {error}") from error
    if code:
        last_lines = " ".join(said.decode(errors="replace").strip().splitlines()[-6:])
        raise SandboxError(f"The setup command `{command}` failed with code {code}. {last_lines}".strip())
