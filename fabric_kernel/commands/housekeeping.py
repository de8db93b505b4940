"""`init`, `config` and `gc`: commands that need no sandbox."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fabric_kernel.commands import kept_data, machine_folders
from fabric_kernel.commands.cards import Card, counted, facts
from fabric_kernel.commands.jobs import tidy_jobs
from fabric_kernel.commands.lifetimes import unasked
from fabric_kernel.commands.spec import Argument, Call, Command, Flag, Result
from fabric_kernel.config.folders import FILE_NAME, find_root
from fabric_kernel.config.profiles import template
from fabric_kernel.errors import ConflictError, FabricError
from fabric_kernel.packages import Layers
from fabric_kernel.reporter import format_bytes, some_of
from fabric_kernel.sandbox.lifetime import leftovers
from fabric_kernel.sandbox.lifetime.inventory import take_inventory
from fabric_kernel.sandbox.lifetime.record import all_records
from fabric_kernel.sandbox.targets import why_unusable


async def _init(call: Call) -> Result:
    profile = call["profile"].lower() if call.has("profile") else None
    path, text = call.session.folder / FILE_NAME, template(profile)
    if path.is_dir():
        raise ConflictError(f"{path} is a folder. Run `fabric init` in a project's own folder.")
    if call.has("force"):
        path.unlink(missing_ok=True)  # Never write through a link.
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise ConflictError(f"{path} exists. Edit it, or add --force to replace it.") from None
    return Result({"file": str(path), "profile": profile}, Card(f"Wrote {path}"))


async def _config(call: Call) -> Result:
    project = call.session.project()
    data = project.describe()
    if data["provider"] is None:
        default = "subprocess" if why_unusable("bubblewrap", project.root) else "bubblewrap"
        data = project.describe("local" if data["image"] else default)
    mounts = [f"{m['source']}:{m['destination']}{':ro' * m['read_only']}" for m in data["mounts"]]
    env = [
        f"{name} (forwarded)" if value is None else f"{name}={value}" for name, value in data["env"].items()
    ]
    shown = {key: value for key, value in data.items() if key not in ("file", "unconfirmed", "settings")}
    shown |= {"mounts": mounts, "env": env, "targets": list(data["targets"])}
    notes = [f"It {reason}." for reason in data["unconfirmed"]]
    notes += ["It is not obeyed until you run `fabric allow`."] if notes else []
    title = f"Settings from {data['file']}" if data["file"] else "There is no .fabric, so the defaults hold"
    return Result(data, Card(title, [facts(**{key: _as_text(value) for key, value in shown.items()})], notes))


def _as_text(value: Any) -> str | None:
    match value:
        case None:
            return None
        case bool():
            return str(value).lower()
        case list():
            return ", ".join(":".join(item.values()) if isinstance(item, dict) else item for item in value)
    return str(value)


async def _gc(call: Call) -> Result:
    session, dry = call.session, call.has("dry-run")
    if not dry:
        await tidy_jobs(call)
    session.reporter.progress("Looking for strays")
    found = await take_inventory(session.root)
    jobs: dict[str, Callable[[], Awaitable[bool]]] = {
        each.listing.machine.id: functools.partial(leftovers.end_unrecorded, each)
        for each in found.unrecorded
    }
    for record in found.records:
        if record.is_stray or record.id in found.unlisted:
            end = leftovers.end_stray if record.is_stray else leftovers.forget_if_gone
            jobs[record.id] = functools.partial(end, session, record)
    removed, failed = [], {}
    for name, job in jobs.items():
        session.reporter.progress(f"Removing {name}")
        try:
            if dry or await job():
                removed.append(name)
        except FabricError as error:
            failed[name] = str(error)
    staying = [record for record in all_records() if record.id not in removed]
    paths = [*leftovers.leftover_folders(found.records), *leftovers.orphaned_caches(staying)]
    in_use = {Layers(record.target, find_root(Path(record.project))).name for record in staying}
    surplus = await asyncio.to_thread(list, kept_data.surplus_layers(in_use))
    paths += [path for path in surplus if path not in paths]
    folders = [str(path) for path in paths if path.is_dir()]
    files = [str(path) for path in paths if not path.is_dir()]
    for path in () if dry else paths:
        await asyncio.to_thread(leftovers.remove, path)
    freed = 0 if dry else await asyncio.to_thread(session.store.collect)
    on_machines = await machine_folders.collect(session, dry_run=dry)
    summary = facts(
        sandboxes=some_of(removed),
        folders=counted(len(folders), "folder") if folders else None,
        files=counted(len(files), "file") if files else None,
        on_machines=some_of([f"{each['target']}:{each['path']}" for each in on_machines.freed]),
        snapshot_data=format_bytes(freed) if freed else None,
    )
    title = ("Would remove" if dry else "Removed") if summary.rows else "Found nothing to remove"
    notes = [f"{name} is still there. {why}" for name, why in failed.items()] + unasked(found)
    notes += on_machines.notes()
    data = {"removed": removed, "folders": folders, "bytes_freed": freed, "dry_run": dry, "failed": failed}
    data |= {"files": files, "problems": found.problems, "ok": not failed}
    data |= {"machine_folders_freed": on_machines.freed, "machine_folders_kept": on_machines.staying}
    data["kept"] = kept = [*await asyncio.to_thread(kept_data.measure, session), *on_machines.layers.values()]
    return Result(data, Card(title, [summary, kept_data.table_of(kept)], notes))


COMMANDS = (
    Command(
        "init",
        "write a .fabric here; the profiles are minimal, node, python and bun",
        _init,
        (Argument("profile", optional=True),),
        (Flag("force", "replace the one that is here"),),
    ),
    Command("config", "the settings in force here", _config),
    Command(
        "gc",
        "remove stray sandboxes and unused data, and show what is kept",
        _gc,
        flags=(Flag("dry-run", "only say what would be removed"),),
    ),
)
