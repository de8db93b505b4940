"""Copies some variables from one runtime to another, and leaves all else there as it is."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.requests.declarations import Operation, P
from fabric_kernel.errors import FabricError, TrustError
from fabric_kernel.migration.delivery import Moved, describe_load
from fabric_kernel.reporter import some_of
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import ON_HOST, Runtime, Saved
from fabric_kernel.sandbox.session import HostSession

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest

_SHARE_OF_AUTOSAVE_DISK = 4


async def ask_for_names(
    runtime: Runtime, operation: Operation[P, list[str]], /, *_: P.args, **params: P.kwargs
) -> list[str]:
    """The names of variables that an operation gives, without any that no variable could have."""
    return [name for name in await runtime.operate(operation, *_, **params) if name.isidentifier()]


async def carry(
    session: HostSession,
    names: Sequence[str],
    source: Runtime,
    destination: Runtime,
    *,
    trust: bool,
    hold: Callable[[Saved], Awaitable[None]] | None = None,
) -> Moved:
    """From an untrusted runtime to the host without `trust`, only plain data goes: all of `names`, or none.

    `hold` takes over the state that `destination` was given, which is otherwise released there.
    """
    if not names:
        return Moved()
    if source.untrusted and destination.label in ON_HOST and not trust:
        assert isinstance(source, LiveSandbox)
        return await _carry_plain(names, source, destination)
    manifest = await _store(session, names, source)
    saved = manifest.variables
    assert saved
    if source.untrusted:
        destination.distrust()
    try:
        sent, notices = await destination.stock(manifest)
        session.reporter.progress(f"Loading variables on {destination.label}")
        moved = describe_load(await destination.load(saved, replace=False))
    finally:
        await (hold or destination.release)(saved)
    moved.bytes_sent, moved.notices = sent, notices + moved.notices
    return moved


async def _store(session: HostSession, names: Sequence[str], source: Runtime) -> Manifest:
    """The store keeps the last few, apart from the notebook's autosaves, to spare the source's link."""
    from fabric_kernel.snapshots import Manifest

    session.reporter.progress("Saving variables")
    saved = await source.save(names)
    try:
        packages = await source.packages_in_use(saved["modules"])
        await source.fetch(saved)
    finally:
        await source.release(saved)
    owner, process = f"{session.notebook}#carried", str(os.getpid())
    manifest = Manifest(
        kind="autosave",
        note={"kernel_id": process},
        workspace=str(session.root),
        notebook=owner,
        provider=source.label,
        python=source.python,
        untrusted=source.untrusted,
        variables={**saved, "pin": os.urandom(8).hex()},
        packages=packages,
    )
    await asyncio.to_thread(session.store.add, manifest)
    room = session.settings.autosave_disk // _SHARE_OF_AUTOSAVE_DISK
    await asyncio.to_thread(session.store.prune_autosaves, owner, process, room)
    return manifest


async def _carry_plain(names: Sequence[str], source: LiveSandbox, destination: Runtime) -> Moved:
    async with _packed(names, source, destination.label) as (paths, digests):
        return await assign_plain(digests, lambda name: source.read_file(paths[name]), destination)


async def assign_plain(
    digests: dict[str, str], read: Callable[[str], Awaitable[bytes]], destination: Runtime
) -> Moved:
    """Assign variables from their parcels, which `read` gives by name."""
    if not isinstance(destination, LiveSandbox):
        parcels = {name: await read(name) for name in digests}
        await destination.operate(shell_requests.assign, parcels=parcels)
        return Moved(list(digests), bytes_sent=sum(map(len, parcels.values())))
    moved = Moved(list(digests))
    for name, path in (await destination.operate(shell_requests.make_room, digests=digests)).items():
        data = await read(name)
        await destination.write_file(path, data)
        moved.bytes_sent += len(data)
    await destination.operate(shell_requests.unpack, digests=digests)
    return moved


def not_plain(names: Sequence[str], bound_for: str) -> TrustError:
    return TrustError(
        f"Not plain data (numbers, text, containers, arrays, frames): {some_of(names)}. "
        f"Loading anything else from an isolated sandbox on {bound_for} can run any code as you. "
        "Convert it, or add --trust if you trust all that ran there."
    )


@contextlib.asynccontextmanager
async def _packed(
    names: Sequence[str], source: LiveSandbox, bound_for: str
) -> AsyncIterator[tuple[dict[str, str], dict[str, str]]]:
    """The path in `source` and the digest of each variable's data."""
    try:
        parcels = await source.operate(shell_requests.pack, names=list(names))
        paths, digests = {}, {}
        for name in names:
            if (parcel := parcels.get(name)) and re.fullmatch("[0-9a-f]{64}", parcel["digest"]):
                paths[name], digests[name] = parcel["path"], parcel["digest"]
        if refused := [name for name in names if name not in paths]:
            raise not_plain(refused, bound_for)
        yield paths, digests
    finally:
        if source.is_connected:
            with contextlib.suppress(FabricError):
                await source.operate(shell_requests.discard)
