"""What is on disk about each job, so that any process can follow it and show it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import json
import os
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from fabric_kernel.config.home import home_folder, write_atomically
from fabric_kernel.errors import FabricError, NotFoundError, UsageError, did_you_mean

FORMAT = 1
_NAME = re.compile(r"\w[\w.-]{0,63}")
_KEY = re.compile(r"[0-9a-f]{12}")
_LOCK_POLL = 0.05


@dataclass
class Job:
    name: str
    root: str
    """The workspace that it belongs to."""
    project: str
    """The notebook's folder, from which `.fabric` and `.env` are found."""
    provider: str
    target: str
    outputs: list[str] = field(default_factory=list)
    trust: bool = False
    key: str = field(default_factory=lambda: os.urandom(6).hex())
    """Names its folder. Unlike `name`, it never changes."""
    status: str = "starting"
    """Then `running`, and at last `done`, `failed`, `cancelled` or `lost`."""
    reason: str = ""
    """Why it is not `done`."""
    sandbox_id: str = ""
    started: float = field(default_factory=time.time)
    until: float | None = None
    """Its time limit."""
    seconds: float | None = None
    """How long it ran."""
    snapshot: str = ""
    """The id of the snapshot that holds its variables."""
    parcels: dict[str, str] = field(default_factory=dict)
    """The digest of each variable that is also here as plain data."""
    notices: list[str] = field(default_factory=list)
    """What the process that collected it had to say, since nobody may have been there."""
    collected: float | None = None
    """When `wait` or `cancel` gave the user its end."""
    format: int = FORMAT

    @property
    def folder(self) -> Path:
        return job_folder(self.key)

    @property
    def has_ended(self) -> bool:
        return self.status not in ("starting", "running")

    def describe(self) -> dict[str, Any]:
        seconds = time.time() - self.started if self.seconds is None else self.seconds
        return {
            "job": self.name,
            "status": self.status,
            "provider": self.provider,
            "target": self.target,
            "sandbox_id": self.sandbox_id or None,
            "seconds": round(seconds, 1),
            "reason": self.reason or None,
            "ends_in_seconds": None if self.has_ended else self.until and round(self.until - time.time(), 1),
            "collected": self.collected is not None,
        }

    def write(self) -> None:
        write_atomically(self.folder / "job.json", json.dumps(dataclasses.asdict(self), indent=1).encode())

    def refresh(self) -> None:
        """Take in what other processes changed."""
        if (stored := read_job(self.key)) is None:
            raise NotFoundError(f"Job '{self.name}' has been removed. `%fabric jobs` shows the others.")
        vars(self).update(vars(stored))

    def update(self, **changes: Any) -> None:
        with names_lock():
            self.refresh()
            vars(self).update(changes)
            self.write()

    def try_lock(self, role: str) -> BaseFileLock | None:
        """One process at a time is a job's `watcher`, and one its `collector`."""
        lock = FileLock(self.folder / f"{role}.lock", blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            return None
        return lock

    def has(self, role: str) -> bool:
        with names_lock():  # Or two processes that look at once would see each other.
            if lock := self.try_lock(role):
                lock.release()
        return lock is None

    @contextlib.asynccontextmanager
    async def acting_as(self, role: str) -> AsyncIterator[None]:
        while not (lock := self.try_lock(role)):
            await asyncio.sleep(_LOCK_POLL)
        try:
            self.refresh()
            yield
        finally:
            lock.release()


def job_folder(key: str) -> Path:
    return home_folder("jobs") / key


def names_lock() -> BaseFileLock:
    """Held while a job's record is changed or a name is given."""
    return FileLock(home_folder("jobs") / "names.lock", timeout=10, is_singleton=True)


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        fix = "Put the target before --background." if "://" in name else "Choose another."
        raise UsageError(
            f"A job's name has up to 64 letters, digits, dots and hyphens, unlike '{name[:80]}'. {fix}"
        )


def free_name(stem: str, taken: set[str]) -> str:
    return next(name for number in itertools.count(1) if (name := f"{stem}-{number}") not in taken)


def read_job(key: str) -> Job | None:
    path = job_folder(key) / "job.json"
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise FabricError(f"The job in {path.parent} was made by a newer Fabric. Upgrade fabric-kernel.")
        return Job(**stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, KeyError) as error:
        raise FabricError(
            f"The record {path} is damaged. Delete its folder, then run `fabric gc`."
        ) from error


def all_jobs(root: Path | None = None, problems: list[str] | None = None) -> list[Job]:
    """Of this workspace or of all, oldest first. One that can't be read is only named in `problems`."""
    found = []
    for key in filter(_KEY.fullmatch, os.listdir(home_folder("jobs"))):
        try:
            found.append(read_job(key))
        except FabricError as error:
            if problems is not None:
                problems.append(str(error))
    chosen = [job for job in found if job and (root is None or job.root == str(root))]
    return sorted(chosen, key=lambda job: job.started)


def find_job(root: Path, name: str) -> Job:
    problems: list[str] = []
    known = {job.name: job for job in all_jobs(root, problems)}
    if name in known:
        return known[name]
    fix = did_you_mean(name, known) or " `%fabric jobs` shows them."
    raise NotFoundError(" ".join([f"This workspace has no job '{name[:80]}'.{fix}", *problems[:1]]))
