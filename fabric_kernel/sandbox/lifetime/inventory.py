"""What is running: the sandboxes on record, and machines of ours that have no record."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fabric_kernel.config.home import home_folder, write_atomically
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError
from fabric_kernel.providers import Listing, Provider
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox.lifetime.record import Record, all_records, record_folder
from fabric_kernel.sandbox.targets import open_provider

_FORMAT = 1
_ANSWER_SECONDS = 15.0


class Unrecorded(NamedTuple):
    provider: Provider
    listing: Listing


@dataclass
class Inventory:
    records: list[Record] = field(default_factory=list)
    unlisted: set[str] = field(default_factory=set)
    """The ids of records whose machine their provider does not list."""
    resting: dict[str, str] = field(default_factory=dict)
    """By id, the status of jobs' machines that have paused or stopped by themselves."""
    unrecorded: list[Unrecorded] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    """Why a provider could not be asked, by its name."""

    def describe(self) -> list[dict[str, Any]]:
        statuses = dict.fromkeys(self.unlisted, "gone") | self.resting
        recorded = [
            describe_record(record) | ({"status": statuses[record.id]} if record.id in statuses else {})
            for record in self.records
        ]
        return recorded + [describe_unrecorded(each) for each in self.unrecorded]


def describe_record(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        "provider": record.target.provider,
        "target": record.target.label,
        "name": record.target.name,
        "status": "stray" if record.is_stray else record.status,
        "kept": record.kept,
        "is_job": bool(record.job),
        "owner": record.owner if record.owner_lives else None,
        "workspace": record.workspace,
        "age_seconds": round(time.time() - record.created, 1),
        "ends_in_seconds": record.until and round(record.until - time.time(), 1),
    }


def describe_unrecorded(found: Unrecorded) -> dict[str, Any]:
    machine, target = found.listing.machine, found.provider.target
    return dict.fromkeys(("name", "owner", "workspace", "age_seconds", "ends_in_seconds")) | {
        "id": machine.id,
        "provider": target.provider,
        "target": target.label,
        "status": "stray",
        "kept": False,
        "is_job": False,
    }


def _service_of(target: Target) -> Target:
    """The part of a target that decides which machines its provider lists."""
    return Target(target.provider, context=target.context, namespace=target.namespace, cloud=target.cloud)


def note_use(target: Target, root: Path) -> None:
    """Only services that were used from this `FABRIC_HOME` can hold its machines, so no other is asked."""
    service = _service_of(target).to_json()
    # A workspace's `.env` may hold the key to another account.
    keys = str(root) if (root / ".env").is_file() else ""
    content = json.dumps({"format": _FORMAT, "target": service, "keys": keys}).encode()
    path = home_folder("services") / f"{hashlib.sha256(content).hexdigest()[:16]}.json"
    if not path.exists():
        write_atomically(path, content)


def _services_used(root: Path) -> set[tuple[Target, Path]]:
    found = set()
    for path in home_folder("services").glob("*.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(path.read_bytes())
            found.add((Target.from_json(stored["target"]), Path(stored["keys"] or root)))
    return found


async def take_inventory(root: Path) -> Inventory:
    """Asks all providers at once. One that does not answer hides nothing of the others."""
    found, before = Inventory(), all_records()
    listed: dict[Target, dict[str, Unrecorded]] = {}

    async def ask(service: Target, keys: Path) -> None:
        try:
            provider = open_provider(service, keys, Reporter())
            if (listings := await _list(provider)) is not None:
                machines = {each.machine.id: Unrecorded(provider, each) for each in listings}
                listed.setdefault(service, {}).update(machines)
        except TimeoutError:
            found.problems[service.provider] = f"It gave no answer in {_ANSWER_SECONDS:g} s."
        except FabricError as error:
            found.problems[service.provider] = str(error)

    await asyncio.gather(*(ask(*each) for each in _services_used(root)))
    # A record is written before its machine is made, so it is looked for only now.
    found.records, known = all_records(), {record.id for record in before}
    machines = {name: each for service in listed.values() for name, each in service.items()}
    found.unrecorded = [
        each
        for name, each in sorted(machines.items())
        if not (name in known or each.listing.machine.persistent or _has_record(name))
    ]
    jobs = (machines[record.id].listing for record in before if record.job and record.id in machines)
    found.resting = {each.machine.id: each.status for each in jobs if each.status in ("paused", "stopped")}
    found.unlisted = {
        record.id
        for record in before
        if record.kept and not (record.job or record.owner_lives or record.machine.persistent)
        if _service_of(record.target) in listed and record.target.provider not in found.problems
        if record.id not in machines or machines[record.id].listing.status == "stopped"
        if record.status == "running" and not record.target.pod
    }
    return found


def _has_record(sandbox_id: str) -> bool:
    """Even one that can't be read."""
    return (record_folder(sandbox_id) / "record.json").exists()


async def _list(provider: Provider) -> Sequence[Listing] | None:
    if provider.why_unusable():
        return None
    try:
        return await asyncio.wait_for(provider.list(), _ANSWER_SECONDS)
    finally:
        await provider.close()
