"""A sandbox's autosaves, as the host sees them. The agent makes them; the host decides where each is kept."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, TypedDict

from fabric_kernel.common.requests import chunks as chunks_requests
from fabric_kernel.common.requests import kernel as kernel_requests
from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.requests.chunks import Autosave, AutosaveNews, Step
from fabric_kernel.config.home import write_atomically
from fabric_kernel.link.answers import checked
from fabric_kernel.sandbox.capture import bring_home, manifest_of
from fabric_kernel.sandbox.lifetime.record import Record
from fabric_kernel.sandbox.parts import Parts
from fabric_kernel.sandbox.runtime import Runtime

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest

_OWNER_FILE, _FORMAT = "autosaves.json", 1
# How long an interrupted cell may take to stop. A local kernel that lingers is in its successor's way.
_INTERRUPT_SECONDS, _LOCAL_INTERRUPT_SECONDS = 30.0, 2.0


class Owner(TypedDict):
    """The notebook's kernel whose state a sandbox holds."""

    notebook: str
    kernel_id: str
    connection: str
    kept_as: str | None
    """On a machine whose disk lasts, the name under which the newest autosave stays there."""


def owner_of(record: Record) -> Owner | None:
    """Set for as long as the sandbox may have a state that is saved nowhere else."""
    try:
        stored = json.loads((record.home / _OWNER_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return stored["owner"] if stored.get("format") == _FORMAT else None


def pointer_id(kernel_id: str) -> str:
    """Of the snapshot that only says on which machine this kernel's newest autosave is."""
    return f"kept-{kernel_id}"


class SandboxAutosaves:
    def __init__(self, parts: Parts, runtime: Runtime) -> None:
        self._parts, self._runtime, self._session = parts, runtime, parts.session

    @property
    def can_stay(self) -> bool:
        """Whether the machine is elsewhere, and its disk outlasts the sandbox."""
        return not self._parts.provider.local and self._parts.machine.disk_lasts

    def claim(self, owner: Owner) -> None:
        """From now on the sandbox's ending keeps its last state for this kernel, whoever ends it."""
        content = json.dumps({"format": _FORMAT, "owner": owner}).encode()
        write_atomically(self._parts.record.home / _OWNER_FILE, content)

    def disown(self) -> None:
        """The state is safe elsewhere."""
        (self._parts.record.home / _OWNER_FILE).unlink(missing_ok=True)

    def name_present(self, step: Step) -> None:
        """The kernel's state is this step, which no cell made. It does not wait for the answer."""
        if not self._parts.link.failure:
            self._parts.link.channel(chunks_requests.autosave_as, step=step)

    async def news(self) -> AsyncIterator[AutosaveNews]:
        with self._parts.link.channel(chunks_requests.autosaves) as channel:
            while (news := await channel.receive_json()) is not None:
                yield checked(news, AutosaveNews)

    async def of_step(self, step: str | None) -> Autosave | None:
        """That step's, or the newest. The caller releases what it has `saved`."""
        return await self._parts.carrier.autosave_of(step)

    async def recall(self, name: str) -> Autosave | None:
        """What an earlier sandbox left on this machine. The caller releases what it has `saved`."""
        return await self._parts.carrier.recall(name)

    def note(self, owner: Owner, cell: int) -> dict[str, Any]:
        """For the manifest of an autosave."""
        record = self._parts.record
        own = {"kernel_id": owner["kernel_id"], "connection": owner["connection"]}
        return own | {"cell": cell, "sandbox": record.id, "target": record.target.to_json()}

    async def bring_home(self, owner: Owner, autosave: Autosave) -> str:
        """Returns the snapshot's id."""
        store, mark = self._session.store, f"{autosave['step']} {autosave['serial']}"
        for newest in (await asyncio.to_thread(store.autosaves, owner["notebook"]))[:1]:
            if newest.note.get("save") == mark:
                return newest.id
        note = self.note(owner, autosave["cell"]) | {"save": mark}
        details = {"kind": "autosave", "notebook": owner["notebook"], "note": note}
        return (await bring_home(self._session, self._runtime, autosave["saved"], **details)).manifest.id

    async def point_to(self, owner: Owner, cell: int, saved: dict[str, Any] | None) -> Manifest:
        """Note in the store that the newest autosave is on the machine. Without `saved`, it asks nothing."""
        pointer = manifest_of(
            self._session,
            self._runtime,
            id=pointer_id(owner["kernel_id"]),
            kind="autosave",
            notebook=owner["notebook"],
            note=self.note(owner, cell) | {"kept_as": owner["kept_as"]},
            packages=await self._runtime.packages_in_use(saved["modules"]) if saved else [],
            bytes_total=saved["bytes"] if saved else 0,
        )
        await asyncio.to_thread(self._session.store.replace, pointer)
        return pointer

    async def prune(self, owner: Owner) -> None:
        store, limit = self._session.store, self._session.settings.autosave_disk
        await asyncio.to_thread(store.prune_autosaves, owner["notebook"], owner["kernel_id"], limit)

    async def save_last(self) -> None:
        """Before the kernel exits: save its present state whatever its size, unless that is done."""
        parts, call = self._parts, self._parts.link.call
        if not owner_of(parts.record):
            return
        activity = await call(kernel_requests.activity)
        has_moved_on = False
        if activity["busy"]:
            parts.kernel.interrupt()
            seconds = _LOCAL_INTERRUPT_SECONDS if parts.provider.local else _INTERRUPT_SECONDS
            with contextlib.suppress(TimeoutError):  # The autosave from before that cell is then the last.
                await asyncio.wait_for(call(kernel_requests.until_idle), seconds)
        elif activity["running"]:
            with contextlib.suppress(TimeoutError):  # A thread holds the interpreter.
                asking = self._runtime.operate(shell_requests.background_work)
                has_moved_on = bool(await asyncio.wait_for(asking, _LOCAL_INTERRUPT_SECONDS))
        await call(chunks_requests.save_last, even_if_saved=has_moved_on)

    async def keep_last(self, *, disk_lasts: bool) -> None:
        """Before the machine is released: bring the last autosave home, or leave a large one there."""
        if not (owner := owner_of(self._parts.record)):
            return
        name = owner["kept_as"]
        kept = await self.recall(name) if name else None
        # An agent that had died and was started again knows only what is on the disk.
        if last := await self.of_step(None) or kept:
            self._runtime.python = self._runtime.python or await self._parts.packages.prepare()
            is_kept = kept and (kept["step"], kept["serial"]) == (last["step"], last["serial"])
            if disk_lasts and is_kept and last["saved"]["bytes"] > self._session.settings.autosave_home:
                await self.point_to(owner, last["cell"], last["saved"])
            else:
                await self.bring_home(owner, last)
            await self.prune(owner)
        self.disown()
