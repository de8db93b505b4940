"""What this notebook's previous kernel left, and the line that brings it back."""

from __future__ import annotations

import asyncio
import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fabric_kernel.config.home import fabric_home
from fabric_kernel.config.target import Target
from fabric_kernel.errors import NotFoundError, SandboxTimeoutError
from fabric_kernel.sandbox.autosaves import owner_of
from fabric_kernel.sandbox.lifetime.record import Record, all_records
from fabric_kernel.sandbox.session import HostSession

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest, Summary

BEFORE_RESTART = "before-restart"
"""Stands for the previous kernel's last autosave, which may still be on its way home."""
_PATIENCE, _LOOK_EVERY = 120.0, 0.1


@dataclass
class Previous:
    autosave: Summary | None
    """The last one that is in the store by now."""
    sandbox: Record | None
    """Its sandbox, if that is still ending or was left running."""
    target: Target | None
    is_certain: bool
    """Otherwise it may be another notebook's, of the same folder."""
    name: str

    def command(self, current: Target | None) -> str:
        """`current` is where cells run now."""
        if self.sandbox and self.sandbox.kept:
            return f"%fabric attach {self.sandbox.id}"
        on = f" --on {shlex.quote(self.target.label)}" if self.target and self.target != current else ""
        return f"%fabric restore {self.name}{on}"


def find_previous(session: HostSession, kernel_id: str) -> Previous | None:
    """It blocks. A restart keeps the kernel's connection, which tells whose the autosaves are."""
    if not ((fabric_home() / "snapshots").exists() or any(map(owner_of, all_records()))):
        return None
    store, connection = session.store, session.connection
    if connection:
        store.follow_rename(connection, session.notebook)
    earlier = [each for each in store.autosaves(session.notebook) if each.note.get("kernel_id") != kernel_id]
    own = [each for each in earlier if connection and each.note.get("connection") == connection]
    autosave = next(iter(own or earlier), None)
    sandbox, is_certain = None, bool(own) or session.notebook != str(session.folder)
    for record in all_records():
        owner = owner_of(record)
        if not owner or owner["kernel_id"] == kernel_id or (record.owner_lives and not record.ending):
            continue
        is_newer = autosave is None or autosave.is_older_than(record.created)
        is_last = is_newer or (autosave and autosave.note.get("kernel_id") == owner["kernel_id"])
        if connection and owner["connection"] == connection and (is_last or not own):
            sandbox, is_certain = record, True
        elif owner["notebook"] == session.notebook and is_last and not own:
            sandbox = record
    if not (autosave or sandbox):
        return None
    stored = autosave and autosave.note.get("target")
    target = sandbox.target if sandbox else Target.from_json(stored) if stored else None
    is_taken = any(each.name == BEFORE_RESTART for each in store.list(session.root))
    return Previous(
        autosave, sandbox, target, is_certain, autosave.id if autosave and is_taken else BEFORE_RESTART
    )


async def last_state(session: HostSession, kernel_id: str) -> Manifest:
    """The previous kernel's state at its end. It waits for a sandbox that is still saving that."""
    deadline = session.clock.now() + _PATIENCE
    while (previous := await asyncio.to_thread(find_previous, session, kernel_id)) and (
        record := previous.sandbox
    ):
        if record.kept:
            break
        if session.clock.now() > deadline:
            older = previous.autosave
            way_on = (
                f", or go back to cell {older.note.get('cell')}: `%fabric restore {older.id}`"
                if older
                else ""
            )
            raise SandboxTimeoutError(
                f"The previous kernel's last state has not come from sandbox {record.id} on "
                f"{record.target.label} yet. Try again later{way_on}."
            )
        session.reporter.progress(f"Waiting for the previous kernel's last save on {record.target.label}")
        await session.clock.sleep(_LOOK_EVERY)
    if not (previous and previous.autosave):
        raise NotFoundError("No earlier kernel of this notebook left an autosave. See `%fabric snapshots`.")
    return await asyncio.to_thread(session.store.find, session.root, previous.autosave.id)
