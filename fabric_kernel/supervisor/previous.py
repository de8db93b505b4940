"""What this notebook's previous kernel left, and the line that brings it back."""

from __future__ import annotations

import asyncio
import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fabric_kernel.config.home import fabric_home
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, NotFoundError, SandboxTimeoutError
from fabric_kernel.sandbox.autosaves import owner_of
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.record import Record, all_records
from fabric_kernel.sandbox.recorded import end_recorded
from fabric_kernel.sandbox.session import HostSession

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest, Summary

BEFORE_RESTART = "before-restart"
"""Stands for the previous kernel's last autosave, which may still be on its way home."""
_PATIENCE, _LOOK_EVERY = 120.0, 0.1
# A watchdog that lives has begun the ending by then. None does after this computer has restarted.
_WATCHDOG_SECONDS = 5.0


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
        # Its kernel may have detached it, and gone on in another.
        key, value = ("sandbox", record.id) if record.kept else ("kernel_id", owner["kernel_id"])
        is_last = not autosave or autosave.is_older_than(record.created) or autosave.note.get(key) == value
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


async def _await_ending(session: HostSession, record: Record, waited: float) -> None:
    if waited > _PATIENCE:
        raise SandboxTimeoutError(
            f"The previous kernel's last state has not come from sandbox {record.id} on "
            f"{record.target.label} yet. Try again later."
        )
    if waited > _WATCHDOG_SECONDS and not record.ending:
        await end_recorded(session, record, Reason.SHUTDOWN)
    await session.clock.sleep(_LOOK_EVERY)


async def last_state(session: HostSession, kernel_id: str) -> Manifest:
    """The previous kernel's state at its end. It waits for a sandbox that is still saving that."""
    began = session.clock.now()
    while True:
        previous = await asyncio.to_thread(find_previous, session, kernel_id)
        if not (previous and (record := previous.sandbox)) or record.kept:
            break
        session.reporter.progress(f"Waiting for the previous kernel's last save on {record.target.label}")
        try:
            await _await_ending(session, record, session.clock.now() - began)
        except FabricError as error:
            if older := previous.autosave:
                way_on = f"`%fabric restore {older.id}` goes back to cell {older.note.get('cell')}."
                raise type(error)(f"{error} {way_on}") from error
            raise
    if not (previous and previous.autosave):
        raise NotFoundError("No earlier kernel of this notebook left an autosave. See `%fabric snapshots`.")
    return await asyncio.to_thread(session.store.find, session.root, previous.autosave.id)
