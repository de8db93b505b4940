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
from fabric_kernel.reporting import Reporter
from fabric_kernel.sandbox import ending, starting
from fabric_kernel.sandbox.box import Box
from fabric_kernel.sandbox.handoff import hand_off
from fabric_kernel.sandbox.keeping import keep_new
from fabric_kernel.sandbox.records import Record, remove_unused_scratch
from fabric_kernel.sandbox.release import stop_recorded
from fabric_kernel.sandbox.scratch import is_scratch, new_scratch
from fabric_kernel.sandbox.site import Site
from fabric_kernel.sandbox.transfer import Moved

PathLike = str | os.PathLike[str]


class Log(Reporter):
    def notice(self, text: str) -> None:
        logging.getLogger("fabric_kernel").warning("%s", text)


async def create(target: str | None, workspace: PathLike | None, keep: bool, options: dict[str, Any]) -> Box:
    shared = None if workspace is None else Path(workspace).expanduser().resolve()
    if shared and not shared.is_dir():
        raise NotFoundError(
            f"There is no folder {shared}. Make it, or leave out workspace= for an empty one."
        )
    async with _new_site(shared or Path.cwd(), shared or new_scratch()) as site:
        if shared and is_home_or_above(shared) and not site.settings.allow_home:
            raise UsageError(
                f"{shared} is a home or root folder. Choose a project's folder, "
                "or put `allow_home: true` in a .fabric there."
            )
        box = await starting.create(site, await _resolve(site, target, options))
        if keep:
            await _keep(box)
        return box


async def resume(record: Record, *, force: bool) -> Box:
    if record.owner_lives and record.owner != os.getpid() and not force:
        raise record.in_use("pass force=True")
    site = Site(Path(record.project), Log(), workspace=Path(record.workspace))
    site.notebook = record.notebook
    return await starting.attach(site, record, kept=record.kept)


async def copy_to(
    source: Box, target: str, options: dict[str, Any], *, apart: bool, strict: bool, trust: bool
) -> tuple[Box, Moved]:
    """A new sandbox with all that `source` holds. With `apart`, a private workspace is not shared."""
    site = source.site
    chosen = await _resolve(site, target, options)
    if not (apart and is_scratch(source.workspace.root)):
        box, _, moved = await hand_off(site, source, chosen, strict=strict, trust=trust)
        return box, moved
    async with _new_site(site.folder, new_scratch()) as other:
        await source.level()
        files = await source.workspace.capture(site.store)
        await other.workspace(on_host=False).restore(site.store, files.entries, choice="all")
        box, _, moved = await hand_off(other, source, chosen, strict=strict, trust=trust)
    moved.notices = [notice for notice in moved.notices if str(source.workspace.root) not in notice]
    moved.notices += [f"{each['name']} was not copied: {each['reason']}." for each in files.skipped]
    return box, moved


async def end(box: Box, *, connected: bool) -> None:
    """Nothing in a private workspace needs to come home first."""
    try:
        if connected and box.claim.is_mine and not box.link.failure:
            box.record.update(kept=False)
            await (ending.discard(box) if is_scratch(box.workspace.root) else ending.stop(box))
            return
        await ending.leave(box)
        if box.record.refresh():
            await stop_recorded(box.site, box.record)
    finally:
        if not is_scratch(box.workspace.root):
            box.workspace.close()


def tell(moved: Moved) -> Moved:
    """Log what did not arrive, so that no loss is silent."""
    losses = [f"{each['name']} was not carried: {each['reason']}" for each in moved.not_carried]
    for notice in (*losses, *moved.notices):
        Log().notice(notice)
    return moved


@contextlib.asynccontextmanager
async def _new_site(folder: Path, workspace: Path) -> AsyncIterator[Site]:
    try:
        yield Site(folder, Log(), workspace=workspace)
    except BaseException:
        await asyncio.to_thread(remove_unused_scratch, str(workspace))
        raise


async def _resolve(site: Site, target: str | None, options: dict[str, Any]) -> Target:
    if "provider" in options:
        raise UsageError('There is no option `provider`. Give the target first, as in create("local").')
    pairs = options_from_python(**options)
    if target is None:
        return await site.starting_target(pairs)
    name, flags = split_target(target)
    return await site.resolve(name, [*flags, *pairs])


async def _keep(box: Box) -> None:
    try:
        await keep_new(box.claim, box)
    except BaseException:
        await ending.discard(box)
        raise
