"""A handoff up to the switch: the source is only read, and a target that fails is removed."""

from __future__ import annotations

import asyncio
import contextlib
import re
from typing import Any, NamedTuple

from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, KernelDiedError, SandboxError, SandboxTimeoutError
from fabric_kernel.migration.delivery import Moved, check_trust, deliver, keep_what_failed
from fabric_kernel.reporter import format_bytes, some_of
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.capture import Taken, take_snapshot
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import cancel, together

BEFORE_HANDOFF = "before-handoff"
_FAILED_IMPORT = re.compile("needs the module|ImportError|ModuleNotFoundError")


class Arrival(NamedTuple):
    sandbox: LiveSandbox
    taken: Taken
    moved: Moved


async def hand_off(
    session: HostSession,
    source: Runtime,
    target: Target,
    *,
    strict: bool = False,
    trust: bool = False,
    prepared: LiveSandbox | None = None,
    **details: Any,
) -> Arrival:
    """A new sandbox with all that `source` holds. `details` go into the snapshot that carries it.

    `prepared` is that sandbox, if it has been started already. It too is removed after a failure.
    """
    sync = source.sync if strict else source.sync_before_leaving
    made, sent_ahead = ([prepared], prepared.bytes_sent) if prepared else ([], 0)
    received_before = bytes_from(source)
    importing: list[asyncio.Task[None]] = []
    sending: list[asyncio.Task[None]] = []
    is_saved = asyncio.Event()
    stored: asyncio.Future[Taken] = asyncio.get_running_loop().create_future()

    def send_ahead(sandbox: LiveSandbox) -> None:
        if not sandbox.is_local:
            sending.append(asyncio.create_task(_send_ahead(sandbox, stored)))

    async def start(libraries: list[str]) -> None:
        if prepared:
            await prepared.while_reachable(prepared.sync())
        else:
            made.append(await startup.create(session, target, on_synced=send_ahead))
        if libraries:
            importing.append(asyncio.create_task(_import_ahead(made[0], libraries, is_saved)))

    async def capture() -> Taken:
        taken = await take_snapshot(
            session, source, files=False, on_saved=is_saved.set, **{"kind": "safety", **details}
        )
        if strict:
            refuse_losses(taken.manifest.variables or {})
        stored.set_result(taken)
        await sync()  # Saving flushes open files.
        return taken

    try:
        check_trust(source.untrusted, target.provider, trust)
        startup.check_target(session, target)
        await sync()
        # Elsewhere these may have to be installed first.
        libraries = await source.operate(shell_requests.libraries) if source.label == target.label else []
        taken, catalog, _ = await together(capture(), catalog_for(source, target), start(libraries))
        sandbox = made[0]
        await _check_room(sandbox, taken)
        if catalog:
            await sandbox.offer(catalog)
        later = [] if importing or prepared else await source.operate(shell_requests.libraries)
        moved = await _load(session, taken, source, sandbox, later)
        await asyncio.gather(*importing, *sending)
        _refuse_without_packages(sandbox, moved)
        if strict:
            refuse_losses(vars(moved))
        await keep_what_failed(session, taken.manifest, moved, BEFORE_HANDOFF)
        if sandbox.workspace is not source.workspace:
            moved.notices.append(f"The files in {source.workspace.root} stay behind: the workspaces differ.")
    except BaseException:
        await cancel(*importing, *sending)
        for sandbox in made:
            await sandbox.discard()
        raise
    crossed = bytes_from(source) - received_before if sandbox.is_local else sandbox.bytes_sent - sent_ahead
    moved.bytes_sent = crossed or moved.bytes_sent
    return Arrival(sandbox, taken, moved)


def bytes_from(source: Runtime) -> int:
    """All that has come over the link so far, if `source` is on another machine."""
    return source.bytes_received if isinstance(source, LiveSandbox) and not source.is_local else 0


def refuse_losses(report: dict[str, Any]) -> None:
    if lost := report.get("not_carried"):
        reasons = "; ".join(f"{entry['name']} ({entry['reason'].rstrip('.')})" for entry in lost[:5])
        more = f" and {len(lost) - 5} more" if len(lost) > 5 else ""
        raise SandboxError(
            f"Nothing was moved, because these can't be: {reasons}{more}. Delete them, or leave out --strict."
        )


async def _send_ahead(sandbox: LiveSandbox, stored: asyncio.Future[Taken]) -> None:
    """Use the link while the kernel starts. If that fails, the delivery tries again and says why."""
    taken = await asyncio.shield(stored)
    if saved := taken.manifest.variables:
        with contextlib.suppress(FabricError):
            await _check_room(sandbox, taken)
            await sandbox.hold(saved)


def _refuse_without_packages(sandbox: LiveSandbox, moved: Moved) -> None:
    """A missing package that no variable needs is only a notice."""
    names = [entry["name"] for entry in moved.not_carried if _FAILED_IMPORT.search(entry["reason"])]
    if names and sandbox.missing_packages:
        raise SandboxError(
            f"Nothing was moved to {sandbox.label}. {' '.join(sandbox.missing_packages[:5])} "
            f"To move without it, first delete {some_of(names)}."
        )


async def _import_ahead(sandbox: LiveSandbox, libraries: list[str], is_saved: asyncio.Event) -> None:
    """Import libraries while the source is still saving. If that fails, loading the variables says why."""
    with contextlib.suppress(FabricError):
        await sandbox.operate(shell_requests.import_libraries, names=libraries[:1])
        # A save keeps the cores busy. The bookkeeping that follows it leaves all but one idle.
        await is_saved.wait()
        await sandbox.operate(shell_requests.import_libraries, names=libraries)


async def catalog_for(source: Runtime, target: Target) -> dict[str, Any] | None:
    """None if the target stands on the same packages. Listing them takes a third of a second."""
    if isinstance(source, LiveSandbox) and source.shares_packages_with(target):
        return None
    return await source.catalog()


async def _check_room(sandbox: LiveSandbox, taken: Taken) -> None:
    needed, room = (taken.manifest.variables or {}).get("bytes", 0), await sandbox.free_memory()
    if room is not None and needed > room:
        raise SandboxError(
            f"The variables take {format_bytes(needed)}, and {sandbox.label} has {format_bytes(room)} "
            "of memory free. Ask for more with --memory, or delete some variables."
        )


async def _load(
    session: HostSession, taken: Taken, source: Runtime, sandbox: LiveSandbox, libraries: list[str]
) -> Moved:
    try:
        async with sandbox.taking_over(source, taken.manifest.variables or {}, libraries):
            return await deliver(session, taken.manifest, sandbox)
    except (KernelDiedError, SandboxTimeoutError) as error:
        raise type(error)(
            f"The handoff to {sandbox.label} failed, and you are where you were. {error}"
        ) from error
