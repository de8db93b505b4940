"""Autosaves that stayed on their machine, of which the host's store has only a note."""

from __future__ import annotations

import asyncio
import dataclasses
from typing import TYPE_CHECKING

from fabric_kernel.config.target import Target
from fabric_kernel.errors import NotFoundError
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime
from fabric_kernel.sandbox.session import HostSession

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest


def target_of(manifest: Manifest) -> Target | None:
    """Where an autosave was made. An import drops the note, so no stranger chooses this."""
    return Target.from_json(stored) if (stored := manifest.note.get("target")) else None


async def recalled(session: HostSession, pointer: Manifest, runtime: Runtime) -> Manifest:
    """`pointer` with its variables, which are pinned at `runtime` until the caller releases them."""
    assert isinstance(runtime, LiveSandbox) and pointer.kept_as
    if autosave := await runtime.autosaves.recall(pointer.kept_as):
        return dataclasses.replace(pointer, variables=autosave["saved"])
    autosaves = await asyncio.to_thread(session.store.autosaves, pointer.notebook)
    own = [each for each in autosaves if each.note.get("kernel_id") == pointer.note["kernel_id"]]
    older = next((each for each in own if "kept_as" not in each.note), None)
    way_on = f"`%fabric restore {older.id}` goes back to cell {older.note.get('cell')}." if older else ""
    raise NotFoundError(f"{runtime.label} no longer has that autosave. {way_on}".strip())


async def fetched(session: HostSession, manifest: Manifest) -> Manifest:
    """The same snapshot, with its variables in the store. That may take a sandbox on its machine."""
    if not (manifest.kept_as and (target := target_of(manifest))):
        return manifest
    sandbox = await startup.create(session, target, kernel=False)
    try:
        whole = await recalled(session, manifest, sandbox)
        assert whole.variables
        await sandbox.fetch(whole.variables)
    finally:
        await sandbox.discard()
    note = {key: value for key, value in whole.note.items() if key != "kept_as"}
    whole = dataclasses.replace(whole, note=note, bytes_total=whole.content_size())
    await asyncio.to_thread(session.store.replace, whole)
    return whole
