"""A handoff up to the switch: the source is only read, and a target that fails is removed."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any, NamedTuple

from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, KernelDiedError, SandboxError, SandboxTimeoutError
from fabric_kernel.reporting import format_bytes
from fabric_kernel.sandbox import ending, starting
from fabric_kernel.sandbox.box import Box
from fabric_kernel.sandbox.place import Place
from fabric_kernel.sandbox.site import Site
from fabric_kernel.sandbox.tasks import cancel, together
from fabric_kernel.sandbox.transfer import Moved, Taken, check_trust, deliver, take_snapshot


class Arrival(NamedTuple):
    box: Box
    taken: Taken
    moved: Moved


async def hand_off(
    site: Site, source: Place, target: Target, *, strict: bool = False, trust: bool = False, **details: Any
) -> Arrival:
    """A new sandbox with all that `source` holds. `details` go into the snapshot that carries it."""
    check_trust(source.untrusted, target.provider, trust)
    starting.check_target(site, target)
    await source.level()
    made: list[Box] = []
    importing: list[asyncio.Task[None]] = []
    is_saved = asyncio.Event()
    # Elsewhere these may have to be installed first.
    libraries = await source.operate("state.ahead:libraries") if source.label == target.label else []

    async def start() -> None:
        made.append(await starting.create(site, target))
        if libraries and isinstance(libraries, list):
            importing.append(asyncio.create_task(_import_ahead(made[0], libraries, is_saved)))

    async def capture() -> Taken:
        taken = await take_snapshot(
            site, source, files=False, on_saved=is_saved.set, **{"kind": "safety", **details}
        )
        if strict:
            refuse_losses(taken.manifest.variables or {})
        await source.level()  # Saving flushes open files.
        return taken

    try:
        taken, catalog, _ = await together(capture(), _catalog(site, source, target), start())
        box = made[0]
        await _check_room(box, taken)
        if catalog:
            await box.offer(catalog)
        moved = await _load(site, taken, box)
        await asyncio.gather(*importing)
        if strict:
            refuse_losses(vars(moved))
        if box.workspace is not source.workspace:
            moved.notices.append(f"The files in {source.workspace.root} stay behind: the workspaces differ.")
    except BaseException:
        await cancel(*importing)
        for box in made:
            await ending.discard(box)
        raise
    if isinstance(source, Box):
        box.carrier.succeed(source.carrier)
    moved.bytes_sent = moved.bytes_sent if box.provider.local else box.link.bytes_sent
    return Arrival(box, taken, moved)


def refuse_losses(report: dict[str, Any]) -> None:
    if lost := report.get("not_carried"):
        reasons = "; ".join(f"{entry['name']} ({entry['reason'].rstrip('.')})" for entry in lost[:5])
        more = f" and {len(lost) - 5} more" if len(lost) > 5 else ""
        raise SandboxError(
            f"Nothing was moved, because these can't be: {reasons}{more}. Delete them, or leave out --strict."
        )


async def _import_ahead(box: Box, libraries: list[Any], is_saved: asyncio.Event) -> None:
    """The kernel takes the load after these, and the load meets any failure."""
    with contextlib.suppress(FabricError):
        await box.operate("state.ahead:import_libraries", names=libraries[:1])
        # A save keeps the cores busy. The bookkeeping that follows it leaves all but one idle.
        await is_saved.wait()
        await box.operate("state.ahead:import_libraries", names=libraries)


async def _catalog(site: Site, source: Place, target: Target) -> dict[str, Any] | None:
    """None if the target stands on the same packages. Listing them takes a third of a second."""
    if (
        isinstance(source, Box)
        and source.record.project == str(site.folder)  # One that was attached may have another's layer.
        and source.packages.are_all_on(target, site.root)
    ):
        return None
    return await source.catalog()


async def _check_room(box: Box, taken: Taken) -> None:
    needed, room = (taken.manifest.variables or {}).get("bytes", 0), await box.carrier.room()
    if room is not None and needed > room:
        raise SandboxError(
            f"The variables take {format_bytes(needed)}, and {box.label} has {format_bytes(room)} of memory "
            "free. Ask for more with --memory, or delete some variables."
        )


async def _load(site: Site, taken: Taken, box: Box) -> Moved:
    try:
        async with box.carrier.lending(taken.manifest.variables or {}):
            return await deliver(site, taken.manifest, box)
    except (KernelDiedError, SandboxTimeoutError) as error:
        raise type(error)(
            f"The handoff to {box.label} failed, and you are where you were. {error}"
        ) from error
