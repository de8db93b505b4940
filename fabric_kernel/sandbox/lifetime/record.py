"""What is on disk about each live sandbox, so that any process can find it and end it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from filelock import BaseFileLock, FileLock

from fabric_kernel.common.files.removal import remove_tree
from fabric_kernel.config.home import home_folder
from fabric_kernel.config.target import Target
from fabric_kernel.errors import ConflictError, FabricError, NotFoundError, did_you_mean
from fabric_kernel.providers import Machine
from fabric_kernel.sandbox.scratch import is_scratch

FORMAT = 2
"""Format 1 is that of release 0.1, whose agents speak another wire."""
_LOCK_SECONDS = 10.0
_ID = re.compile(r"fab-[0-9a-f]{8}")


def new_id() -> str:
    return f"fab-{os.urandom(4).hex()}"


def record_folder(sandbox_id: str) -> Path:
    return home_folder("sandboxes") / sandbox_id


class EndingNote(TypedDict):
    reason: str
    snapshot: dict[str, Any] | None
    """The manifest's fields for a last snapshot, if one is wanted."""
    delete_machine: bool
    done: list[str]
    """The steps that are finished."""


@dataclass
class Record:
    """Written before the machine is asked for, and removed after it has gone. It holds no secrets."""

    id: str
    target: Target
    machine: Machine
    project: str
    """The notebook's folder, from which `.fabric` and `.env` are found."""
    workspace: str
    folder: str
    """Where on the host, within `workspace`, cells start."""
    created: float = field(default_factory=time.time)
    status: str = "starting"
    """`starting` until the provider has answered, then `running` or `paused`."""
    owner: int | None = None
    """The last owner's process id, for messages. Only `owner_lives` says whether there is an owner."""
    guard: str = ""
    """Names the watchdog that is in charge. Earlier ones stand down."""
    kept: bool = False
    """The user asked for it to outlive its owner."""
    until: float | None = None
    """When Fabric ends it."""
    untrusted: bool = False
    """Its state has been in an isolated sandbox, or was imported."""
    notebook: str = ""
    destination: dict[str, Any] | None = None
    """How its agent is reached. None until one may have been started."""
    synced: bool = False
    """It has had its copy of the workspace, so it may hold files that must come home."""
    machine_folder: str = ""
    """Names the project's folder on the machine, if that outlasts the sandbox."""
    shares_folder: bool = False
    """The machine is remote, but its `--dir` is the host's workspace itself."""
    workspace_device: int | None = None
    """The disk that `workspace` is on, to tell a deleted project from one that is not mounted."""
    ending: EndingNote | None = None
    """How far its ending has got, once that has begun."""
    job: str = ""
    """The key of the job whose results are still there. Only whoever collects that job ends the sandbox."""
    format: int = FORMAT

    def __post_init__(self) -> None:
        self._machine_on_disk = dataclasses.asdict(self.machine)

    @property
    def home(self) -> Path:
        return record_folder(self.id)

    @property
    def ttl_ends(self) -> float | None:
        return self.machine.ttl_ends or (self.target.ttl and self.created + self.target.ttl)

    @property
    def has_older_agent(self) -> bool:
        return self.format < FORMAT and self.destination is not None

    @property
    def owner_lives(self) -> bool:
        """Whether a process holds the owner's lock. Clocks step, and process ids differ between computers."""
        if self.owner is None or self.format < FORMAT:
            return self.owner is not None  # Release 0.1 took no lock, and cleared `owner` as it left.
        try:
            with self._locked() as exists:  # Or two processes that look at once would see each other.
                if exists:
                    with FileLock(self._owner_lock_path(self.guard), blocking=False):
                        pass
        except OSError:
            return True  # It is held, or there is no telling.
        return False

    def lock_as_owner(self, watchdog: str) -> BaseFileLock:
        """Each owner has its own lock, named after its watchdog, since one may take over from another."""
        lock = FileLock(self._owner_lock_path(watchdog), blocking=False, thread_local=False)
        lock.acquire()
        return lock

    def project_is_deleted(self) -> bool:
        """Whether the workspace is missing from a disk that is there. One that is not mounted is not."""
        workspace = Path(self.workspace)
        nearest = next(folder for folder in (workspace, *workspace.parents) if os.path.lexists(folder))
        return nearest != workspace and nearest.lstat().st_dev == self.workspace_device

    @property
    def is_stray(self) -> bool:
        """Nobody uses it, and nobody asked for it to be running now."""
        overdue = self.until is not None and self.until < time.time()
        return not (self.job or self.owner_lives) and (not self.kept or overdue)

    @property
    def is_bare(self) -> bool:
        """It runs without an agent, because its image has no Python."""
        return self.kept and self.destination is None

    def in_use(self, how_to_force: str) -> ConflictError:
        return ConflictError(
            f"Sandbox {self.id} is in use by process {self.owner}. "
            f"Run `fabric detach --id {self.id}` first, or {how_to_force} to take it."
        )

    def check_is_no_job(self) -> None:
        if self.job:
            raise ConflictError(
                f"Sandbox {self.id} runs a job. `%fabric jobs` names it, for `wait`, `logs` and `cancel`."
            )

    def write(self) -> None:
        self.home.mkdir(exist_ok=True)
        self._store()

    def refresh(self) -> bool:
        """Take in what other processes changed. Returns False if one has removed the record."""
        if stored := read_record(self.id):
            machine = self.machine
            if stored._machine_on_disk != self._machine_on_disk:
                vars(machine).update(vars(stored.machine))
            vars(self).update(vars(stored))
            self.machine = machine  # The provider and the link hold this very object.
        return stored is not None

    def update(self, **changes: Any) -> None:
        """Change these fields, and keep what other processes have changed in the others."""
        self.update_if_watched_by(None, **changes)

    def update_if_watched_by(self, watchdog: str | None, /, **changes: Any) -> None:
        """As `update`, but do nothing if another watchdog than this one is in charge by now."""
        with self._locked() as exists:
            exists = exists and self.refresh()
            if watchdog in (None, self.guard):
                vars(self).update(changes)
                if exists:
                    self._store()

    def store_machine(self) -> None:
        """A provider may change the handle and the deadline when it renews or attaches."""
        if dataclasses.asdict(self.machine) != self._machine_on_disk:
            with contextlib.suppress(OSError):  # A full disk must not end a lease. The next call tries again.
                self.update()

    def remove(self) -> None:
        with self._locked():
            (self.home / "record.json").unlink(missing_ok=True)
        remove_tree(str(self.home))
        remove_unused_scratch(self.workspace)

    def _owner_lock_path(self, watchdog: str) -> Path:
        return self.home / f"owner-{watchdog}.lock"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[bool]:
        """Keeps other writers out. Yields whether the record exists."""
        path = self.home / "record.json"
        if not path.exists():
            yield False
            return
        with contextlib.ExitStack() as locked:
            with contextlib.suppress(FileNotFoundError):  # Another process is removing the folder.
                locked.enter_context(FileLock(self.home / "record.lock", timeout=_LOCK_SECONDS))
            yield (exists := path.exists())
        if not exists:
            remove_tree(str(self.home))  # It was removed meanwhile, and the lock made its folder again.

    def _store(self) -> None:
        """Atomically and durably: after a power cut, this file is all that knows of the machine."""
        if self.has_older_agent:
            return  # The release that can still reach it must still be able to read its record.
        self.format = FORMAT
        content, draft = dataclasses.asdict(self), self.home / "record.json.new"
        with draft.open("w", encoding="utf-8") as file:
            json.dump(content, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.home / "record.json")
        self._machine_on_disk = content["machine"]


def read_record(sandbox_id: str) -> Record | None:
    path = record_folder(sandbox_id) / "record.json"
    try:
        stored = json.loads(path.read_bytes())
        stored.pop("owned_since", None)  # Format 1 told by the clock whether its owner lived.
        if stored["format"] > FORMAT:
            raise FabricError(f"Sandbox {sandbox_id} was made by a newer Fabric. Upgrade fabric-kernel.")
        stored |= {"target": Target.from_json(stored["target"]), "machine": Machine(**stored["machine"])}
        return Record(**stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise FabricError(
            f"The record {path} is damaged. Delete its folder, then run `fabric gc`."
        ) from error


def all_records() -> list[Record]:
    """Oldest first. One that can't be read is left out, so that it hides no other."""
    records = []
    for sandbox_id in filter(_ID.fullmatch, os.listdir(home_folder("sandboxes"))):
        try:
            records.append(read_record(sandbox_id))
        except FabricError:
            continue
    return sorted(filter(None, records), key=lambda record: record.created)


def remove_unused_scratch(workspace: str) -> None:
    if is_scratch(workspace) and all(record.workspace != workspace for record in all_records()):
        remove_tree(workspace)


def find_record(id_or_name: str) -> Record:
    if _ID.fullmatch(id_or_name) and (record := read_record(id_or_name)):
        return record
    records = all_records()
    known = {record.target.name: record for record in records if record.target.name}
    known |= {record.id: record for record in records}
    if record := known.get(id_or_name) or known.get(f"fab-{id_or_name}"):
        return record
    if _ID.fullmatch(id_or_name) and not did_you_mean(id_or_name, known):
        raise NotFoundError(
            f"There is no sandbox '{id_or_name}'. `fabric list` shows all. If it was left running and its "
            f"time is up, `%fabric restore end-of-{id_or_name}` brings back its variables."
        )
    raise NotFoundError(
        f"There is no sandbox '{id_or_name}'.{did_you_mean(id_or_name, known)} `fabric list` shows all."
    )
