"""Gets a program its sandbox (new, on record, or with another's state), and ends it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from fabric_kernel.config.folders import is_home_or_above
from fabric_kernel.config.options import options_from_python, split_target
from fabric_kernel.config.target import Target
from fabric_kernel.errors import NotFoundError, UsageError
from fabric_kernel.migration.delivery import Moved
from fabric_kernel.migration.handoff import hand_off
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox import recorded, startup
from fabric_kernel.sandbox.following import follow
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.record import Record, read_record, remove_unused_scratch
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.scratch import is_scratch, new_scratch
from fabric_kernel.sandbox.session import HostSession

PathLike = str | os.PathLike[str]


class Log(Reporter):
    def notice(self, text: str) -> None:
        logging.getLogger("fabric_kernel").warning("%s", text)


async def create(
    target: str | None, workspace: PathLike | None, keep: bool, options: dict[str, Any]
) -> LiveSandbox:
    shared = None if workspace is None else Path(workspace).expanduser().resolve()
    if shared and not shared.is_dir():
        raise NotFoundError(
            f"There is no folder {shared}. Make it, or leave out workspace= for an empty one."
        )
    async with _new_session(shared or Path.cwd(), shared or new_scratch()) as session:
        if shared and is_home_or_above(shared) and not session.settings.allow_home:
            raise UsageError(
                f"{shared} is a home or root folder. Choose a project's folder, "
                "or put `allow_home: true` in a .fabric there."
            )
        sandbox = await startup.create(session, await _resolve(session, target, options))
        if keep:
            await _keep(sandbox)
        return sandbox


async def resume(record: Record, *, force: bool) -> LiveSandbox:
    if record.owner_lives and record.owner != os.getpid() and not force:
        raise record.in_use("pass force=True")
    session = HostSession(Path(record.project), Log(), workspace=Path(record.workspace))
    session.notebook = record.notebook
    return await recorded.attach(session, record, kept=record.kept)


async def copy_to(
    source: LiveSandbox, target: str, options: dict[str, Any], *, apart: bool, strict: bool, trust: bool
) -> tuple[LiveSandbox, Moved]:
    """A new sandbox with all that `source` holds. With `apart`, a private workspace is not shared."""
    from fabric_kernel.workspace.capture import capture_files
    from fabric_kernel.workspace.restore import restore_files

    session = source.session
    chosen = await _resolve(session, target, options, source.target)
    if not (apart and is_scratch(source.workspace.root)):
        sandbox, _, moved = await hand_off(session, source, chosen, strict=strict, trust=trust)
        return sandbox, moved
    async with _new_session(session.folder, new_scratch()) as other:
        await source.sync()
        files = await capture_files(source.workspace, session.store)
        await restore_files(other.workspace(on_host=False), session.store, files.entries, choice="all")
        sandbox, _, moved = await hand_off(other, source, chosen, strict=strict, trust=trust)
    moved.notices = [notice for notice in moved.notices if str(source.workspace.root) not in notice]
    moved.notices += [f"{each['name']} was not copied: {each['reason']}." for each in files.skipped]
    return sandbox, moved


async def end(sandbox: LiveSandbox) -> bool:
    """Returns False if it was kept instead, because it has the only copy of some file."""
    try:
        if sandbox.phase.is_in_use and sandbox.is_mine():
            await sandbox.end(Reason.STOP)
            return not sandbox.is_kept
        await sandbox.leave()
        record = read_record(sandbox.id)
        return record is None or await recorded.end_recorded(sandbox.session, record, Reason.STOP)
    finally:
        if not is_scratch(sandbox.workspace.root):
            sandbox.workspace.close()


def tell(moved: Moved) -> Moved:
    """Log what did not arrive, so that no loss is silent."""
    losses = [f"{each['name']} was not carried: {each['reason']}" for each in moved.not_carried]
    for notice in (*losses, *moved.notices):
        Log().notice(notice)
    return moved


@contextlib.asynccontextmanager
async def _new_session(folder: Path, workspace: Path) -> AsyncIterator[HostSession]:
    try:
        yield HostSession(folder, Log(), workspace=workspace)
    except BaseException:
        await asyncio.to_thread(remove_unused_scratch, str(workspace))
        raise


async def _resolve(
    session: HostSession, target: str | None, options: dict[str, Any], source: Target | None = None
) -> Target:
    if "provider" in options:
        raise UsageError('There is no option `provider`. Give the target first, as in create("local").')
    pairs = options_from_python(**options)
    if target is None:
        return await session.starting_target(pairs)
    name, flags = split_target(target)
    chosen = await session.resolve(name, [*flags, *pairs])
    return follow(chosen, source, dict([*flags, *pairs]), session.root) if source else chosen


async def _keep(sandbox: LiveSandbox) -> None:
    try:
        await sandbox.keep()
    except BaseException:
        await sandbox.discard()
        raise
