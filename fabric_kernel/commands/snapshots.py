"""The commands that save state, go back to it, and keep the saves."""

from __future__ import annotations

import asyncio
import os
import time
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fabric_kernel.commands.cards import Card, Table, counted, facts
from fabric_kernel.commands.reports import losses, report_move, seconds_since, skipped_files
from fabric_kernel.commands.spec import TRUST, Argument, Call, Command, Flag, Result
from fabric_kernel.errors import NotFoundError, UsageError
from fabric_kernel.migration.delivery import FileChoice
from fabric_kernel.migration.kept import fetched, target_of
from fabric_kernel.reporter import format_bytes, format_duration, some_of
from fabric_kernel.sandbox.capture import take_snapshot
from fabric_kernel.supervisor import moves
from fabric_kernel.supervisor.previous import BEFORE_RESTART, find_previous, last_state
from fabric_kernel.supervisor.undo import undo

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest, Summary

_NAME = Argument("name", "snapshot")
_OPTIONAL_NAME = Argument("name", "snapshot", optional=True)
_FILE = Argument("file", "host-path")
_MAX_ROWS = 50


async def _find(call: Call, argument: str = "name") -> Manifest:
    session = call.session
    try:
        return await asyncio.to_thread(session.store.find, session.root, call[argument], session.notebook)
    except NotFoundError:
        if call[argument] != BEFORE_RESTART:
            raise
    return await last_state(session, call.supervisor.autosaver.kernel_id)


async def _find_at_home(call: Call, argument: str = "name") -> Manifest:
    return await fetched(call.session, await _find(call, argument))


def _host_file(call: Call) -> Path:
    path = Path(os.path.normpath(call.session.folder / os.path.expanduser(call["file"])))
    if path.is_relative_to(call.session.root) and not Path(os.path.realpath(path)).is_relative_to(
        call.session.root
    ):
        raise UsageError(
            f"{call['file']} is behind a link that leads out of the workspace. Give its real path."
        )
    return path


async def _snapshot(call: Call) -> Result:
    from fabric_kernel.snapshots.shapes import check_name

    started, name = time.monotonic(), call.get("name") or ""
    check_name(name)
    taken = await take_snapshot(call.session, await call.supervisor.ready(), name=name)
    manifest, saved = taken.manifest, taken.manifest.variables or {}
    call.supervisor.saved_as(manifest)
    data = {
        "name": manifest.label,
        "id": manifest.id,
        **{key: saved[key] for key in ("carried", "not_carried", "notices")},
        "skipped_files": manifest.skipped_files,
        "bytes_total": manifest.bytes_total,
        "bytes_new": taken.bytes_new,
        "seconds": seconds_since(started),
    }
    summary = facts(
        variables=some_of(saved["carried"]) or "none",
        files=counted(sum(entry.kind != "folder" for entry in manifest.files or ()), "file"),
        size=f"{format_bytes(manifest.bytes_total)}, {format_bytes(taken.bytes_new)} new",
        took=format_duration(data["seconds"]),
    )
    tables = [summary, losses(saved["not_carried"], "Not saved"), skipped_files(manifest.skipped_files)]
    return Result(data, Card(f"Saved snapshot {manifest.label}", tables, saved["notices"]))


def _row(summary: Summary) -> tuple[str, ...]:
    remark = summary.note.get("reason", None if summary.kind == "named" else "automatic")
    return (
        f"{summary.name} ({remark})" if remark else summary.name,
        summary.id,
        "" if os.path.isdir(summary.notebook) else os.path.basename(summary.notebook),
        str(summary.note.get("cell", "")),
        datetime.fromisoformat(summary.created).astimezone().strftime("%Y-%m-%d %H:%M:%S"),
        format_bytes(summary.bytes),
        summary.provider,
    )


async def _snapshots(call: Call) -> Result:
    session, notes = call.session, []
    found = await asyncio.to_thread(session.store.list, session.root)
    previous = await asyncio.to_thread(find_previous, session, call.supervisor.autosaver.kernel_id)
    if previous:
        command = previous.command(await call.supervisor.present_target())
        notes.append(f"`{command}` brings back the previous kernel's variables.")
    if previous and previous.autosave:
        found = sorted(
            [*found, previous.autosave._replace(name=previous.name)], key=lambda each: each.created
        )
    if len(found) > _MAX_ROWS:
        notes.append(f"`--json` also lists the {len(found) - _MAX_ROWS:,} older ones.")
    title = "Snapshots" if found else "This workspace has no snapshots. `%fabric snapshot NAME` takes one."
    headings = ("name", "id", "notebook", "after cell", "taken", "size", "on")
    card = Card(title, [Table(headings, [_row(each) for each in found[-_MAX_ROWS:]])], notes)
    keys = ("name", "id", "created", "kind", "bytes", "provider", "notebook")
    listed = [{key: getattr(each, key) for key in keys} | {"cell": each.note.get("cell")} for each in found]
    return Result({"snapshots": listed}, card)


def _file_choice(call: Call) -> FileChoice:
    chosen = call.values.get("files", ["cells"])
    if len(chosen) == 1 and chosen[0] in ("cells", "all", "none"):
        return chosen[0]
    paths = [Path(os.path.normpath(call.session.folder / path)) for path in chosen]
    if outside := [path for path in paths if not path.is_relative_to(call.session.root)]:
        raise UsageError(
            f"--files: {outside[0]} is outside the workspace. Give all, none or a path within it."
        )
    return [path.relative_to(call.session.root).as_posix() for path in paths]


async def _restore(call: Call) -> Result:
    started, manifest = time.monotonic(), await _find(call)
    if call.options and not call.has("on"):
        raise UsageError("A target's options need `--on TARGET`. Add it, or leave them out.")
    on = target_of(manifest)
    if not (on and call.get("on") == on.label and not call.options):  # Else with the options that it had.
        on = await call.target(call["on"]) if call.has("on") else None
    earlier = call.supervisor.sandbox
    moved, before = await moves.restore(
        call.supervisor, manifest, _file_choice(call), on=on, trust=call.has("trust")
    )
    arrived = call.supervisor.sandbox is not earlier
    if before and (replaced := {*moved.files.get("restored", ()), *moved.files.get("removed", ())}):
        await asyncio.to_thread(call.session.store.protect_files, before, replaced - set(before.written))
    if manifest.name == call["name"] and manifest.notebook not in ("", call.session.notebook):
        owner = os.path.basename(manifest.notebook)
        moved.notices.append(f"This notebook has no snapshot of that name, so this one is from {owner}.")
    title, only_files = f"Restored snapshot {manifest.label}", not (manifest.variables or manifest.kept_as)
    if manifest.kind == "autosave" and not manifest.kept_as:
        title += f", the state after cell {manifest.note.get('cell')}"
    result = await report_move(call, title, moved, started, before, arrived=arrived, only_files=only_files)
    result.data["snapshot"] = manifest.id
    return result


async def _undo(call: Call) -> Result:
    started, to_cell = time.monotonic(), call.get("to")
    if to_cell is not None and not (to_cell.isdecimal() and len(to_cell) < 10):
        raise UsageError(f"--to: '{to_cell[:80]}' is not a cell's number. Give one like 7.")
    step, moved, before = await undo(
        call.supervisor, int(to_cell) if to_cell else None, trust=call.has("trust")
    )
    result = await report_move(call, f"Back to {step}", moved, started, before, arrived=False)
    result.data["cell"] = step.cell
    return result


async def _forget(call: Call) -> Result:
    store = call.session.store
    await asyncio.to_thread(store.forget, call.session.root, call["name"], call.session.notebook)
    freed = await asyncio.to_thread(store.collect)
    card = Card(f"Forgot snapshot {call['name']}", [facts(freed=format_bytes(freed))])
    return Result({"name": call["name"], "bytes_freed": freed}, card)


async def _diff(call: Call) -> Result:
    from fabric_kernel.snapshots import diff

    first = await _find_at_home(call)
    if call.has("other"):
        second = await _find_at_home(call, "other")
    else:
        second = (await take_snapshot(call.session, await call.supervisor.ready(), kind="safety")).manifest
        await asyncio.to_thread(call.session.store.forget, call.session.root, second.id)
    changes: dict[str, Any] = diff(first, second)
    groups = ("variables", "files", "packages")
    tables = [Table(None, _diff_rows(changes[group]), group.capitalize()) for group in groups]
    between = f"{first.label} and {second.label if call.has('other') else 'now'}"
    title = (
        f"Changes between {between}"
        if any(table.rows for table in tables)
        else f"Nothing differs between {between}"
    )
    return Result(changes, Card(title, tables))


def _diff_rows(changes: dict[str, Any]) -> list[tuple[str, str, str]]:
    def side(thing: dict[str, Any] | None) -> str:
        if thing is None:
            return ""
        size = "" if thing.get("size") is None else format_bytes(thing["size"])
        return f"{thing.get('version') or thing.get('type') or ''} {size}".strip()

    rows = []
    for kind in ("added", "removed", "changed"):
        for name in changes[kind][:_MAX_ROWS]:
            sides = dict.fromkeys(filter(None, map(side, changes["details"][name].values())))
            rows.append((kind, name, " → ".join(sides)))
        if len(changes[kind]) > _MAX_ROWS:
            rows.append((kind, f"and {len(changes[kind]) - _MAX_ROWS:,} more", ""))
    return rows


async def _export(call: Call) -> Result:
    from fabric_kernel.snapshots import export_snapshot

    manifest, path, chosen = await _find_at_home(call), _host_file(call), call.get("format") or "fabric"
    call.session.reporter.progress(f"Writing {path.name}")
    rules = call.session.workspace(on_host=True).rules()
    notes = await asyncio.to_thread(
        export_snapshot, call.session.store, manifest, path, chosen, rules, with_keys=call.has("with-keys")
    )
    size = path.stat().st_size
    card = Card(
        f"Exported snapshot {manifest.label}", [facts(file=call["file"], size=format_bytes(size))], notes
    )
    return Result(
        {"name": manifest.label, "id": manifest.id, "file": str(path), "bytes": size, "notices": notes}, card
    )


async def _import(call: Call) -> Result:
    from fabric_kernel.snapshots import import_snapshot

    session, path = call.session, _host_file(call)
    session.reporter.progress(f"Reading {path.name}")
    manifest = await asyncio.to_thread(import_snapshot, session.store, path, session.root, call.get("name"))
    carried = (manifest.variables or {}).get("carried", [])
    summary = facts(variables=some_of(carried) or "none", files=counted(len(manifest.files or ()), "file"))
    data = {
        "name": manifest.label,
        "id": manifest.id,
        "carried": carried,
        "bytes_total": manifest.bytes_total,
    }
    return Result(data, Card(f"Imported snapshot {manifest.label}", [summary]))


COMMANDS = (
    Command("snapshot", "save the variables, files and packages", _snapshot, (_OPTIONAL_NAME,)),
    Command("snapshots", "list this workspace's snapshots", _snapshots, only_looks=True),
    Command(
        "restore",
        "go back to a snapshot",
        _restore,
        (_NAME,),
        (
            Flag(
                "files", "which files to rewind, if not those that cells wrote", "all|none|PATH", "host-path"
            ),
            Flag("on", "restore in a new sandbox there", "TARGET", "target"),
            TRUST,
        ),
        takes_options=True,
    ),
    Command(
        "undo",
        "back to the variables as they were before the last cell",
        _undo,
        flags=(Flag("to", "go further back, to the state after this cell", "CELL"), TRUST),
    ),
    Command("forget", "delete a snapshot", _forget, (_NAME,)),
    Command(
        "diff",
        "what differs between two snapshots, or one and now",
        _diff,
        (_NAME, Argument("other", "snapshot", optional=True)),
    ),
    Command(
        "export",
        "write a snapshot as one file",
        _export,
        (_NAME, _FILE),
        (
            Flag("format", "fabric-json holds only files, for the TypeScript Fabric", "fabric|fabric-json"),
            Flag("with-keys", "export variables even if they hold this computer's keys"),
        ),
    ),
    Command("import", "read an exported snapshot", _import, (_FILE, _OPTIONAL_NAME)),
)
