"""`list`, `detach`, `attach` and `stop`: live sandboxes."""

from __future__ import annotations

import os
import time
from typing import Any

from fabric_kernel.commands import machine_folders
from fabric_kernel.commands.cards import Card, Table, facts
from fabric_kernel.commands.jobs import cancel_job
from fabric_kernel.commands.reports import way_back
from fabric_kernel.commands.spec import Argument, Call, Command, Flag, Result
from fabric_kernel.commands.status import describe, runtime_facts
from fabric_kernel.config.quantities import parse_duration
from fabric_kernel.config.target import Target
from fabric_kernel.jobs.record import read_job
from fabric_kernel.reporter import format_duration
from fabric_kernel.sandbox.lifetime.ending import Reason, stays_running
from fabric_kernel.sandbox.lifetime.inventory import Inventory, describe_record, take_inventory
from fabric_kernel.sandbox.lifetime.machine import time_when_detached
from fabric_kernel.sandbox.lifetime.record import Record, find_record, read_record
from fabric_kernel.sandbox.phase import Phase
from fabric_kernel.sandbox.recorded import end_recorded
from fabric_kernel.supervisor import moves

_KEEPS_TRYING = "Fabric keeps trying, even after this kernel ends. `%fabric list` shows what is still there."


def time_to_keep(target: Target, stated: str | None) -> float:
    return parse_duration(stated) if stated else time_when_detached(target)


def unasked(found: Inventory) -> list[str]:
    return [f"{name} could not be asked for strays. {why}" for name, why in found.problems.items()]


def _list_card(sandboxes: list[dict[str, Any]], folders: list[dict[str, Any]], notes: list[str]) -> Card:
    def ends(each: dict[str, Any]) -> str:
        if each["status"] in ("stray", "gone"):
            return "with `fabric gc`"
        if each["is_job"]:
            return "with its job"
        if each["kept"]:
            left = each["ends_in_seconds"]
            return "when stopped" if left is None else f"in {format_duration(max(left, 0))}"
        return "with this kernel" if each["owner"] == os.getpid() else f"with process {each['owner']}"

    rows = [
        (
            " ".join(filter(None, (each["id"], each["name"], "(current)" * each.get("current", False)))),
            each["target"],
            each["status"],
            format_duration(each["age_seconds"]) if each["age_seconds"] is not None else "",
            ends(each),
        )
        for each in sandboxes
    ]
    tables = [Table(("id", "on", "status", "age", "ends"), rows), machine_folders.table_of(folders)]
    return Card("Sandboxes" if rows else "No sandbox is running", tables, notes)


async def _list(call: Call) -> Result:
    sandbox = await call.supervisor.started()
    current = sandbox and sandbox.id
    call.session.reporter.progress("Asking the providers")
    found = await take_inventory(call.session.root)
    sandboxes = [each | {"current": each["id"] == current} for each in found.describe()]
    folders = machine_folders.describe_all()
    data = {"sandboxes": sandboxes, "folders": folders, "problems": found.problems}
    return Result(data, _list_card(sandboxes, folders, unasked(found)))


def detached(record: Record) -> Result:
    left = format_duration((record.until or 0) - time.time())
    state = "is paused, and is kept" if record.status == "paused" else "runs on"
    notes = [f"`%fabric attach {record.id}` goes back to it, and `%fabric stop {record.id}` ends it."]
    if record.machine.deadline and record.machine.deadline < (record.until or 0):
        limit = format_duration(record.machine.deadline - time.time())
        notes.append(f"The provider's own limit ends it sooner, in {limit}.")
    data = describe_record(record) | {"sandbox_id": record.id}
    return Result(data, Card(f"Sandbox {record.id} on {record.target.label} {state} for {left}", notes=notes))


async def _detach(call: Call) -> Result:
    sandbox = await call.sandbox()
    seconds = time_to_keep(sandbox.target, call.get("duration") or call.get("for"))
    await call.supervisor.detach(sandbox, seconds)
    return detached(find_record(sandbox.id))


async def _attach(call: Call) -> Result:
    record, supervisor = find_record(call["id"]), call.supervisor
    if (sandbox := await supervisor.started()) and sandbox.id == record.id:
        return Result(await describe(supervisor), Card(f"Cells already run in sandbox {record.id}"))
    notes = way_back(await moves.attach(supervisor, record, force=call.has("force")))
    if supervisor.sandbox and supervisor.sandbox.has_inherited_cell:
        notes.insert(
            0, "A cell is still running there. Its output goes on here, and later cells wait for it."
        )
    data = await describe(supervisor)
    return Result(
        data, Card(f"Cells now run on {record.target.label}", [facts(**runtime_facts(data))], notes)
    )


def _stopped(
    call: Call, sandbox_id: str, target: Target, notes: list[str], *, persistent: bool, kept: bool
) -> Result:
    """`kept` says that the sandbox had the only copy of a file, of which a notice has told."""
    status, state = ("detached", "is kept, for its files") if kept else ("stopped", "is stopped")
    if not kept and _still_runs(sandbox_id):
        status, state, notes = "stopping", "could not be reached, so it still runs", [_KEEPS_TRYING, *notes]
    if persistent and not (kept or call.has("delete")):
        notes = [stays_running(sandbox_id, target), *notes]
    data = {key: [sandbox_id] * (key == status) for key in ("stopped", "stopping")}
    card = Card(f"Sandbox {sandbox_id} on {target.label} {state}", notes=notes)
    return Result({**data, "id": sandbox_id, "provider": target.provider, "status": status}, card)


def _still_runs(sandbox_id: str) -> bool:
    """A record is removed last, once nothing of its sandbox can be left."""
    return read_record(sandbox_id) is not None


def _with_others(result: Result | None, others: list[str]) -> Result:
    """Adds the sandboxes beside the notebook's that were told to end."""
    stopped = [each for each in others if not _still_runs(each)]
    # A notice has told of any that is kept, for its files.
    running = [each for each in others if (record := read_record(each)) and not record.kept]
    said = [f"Stopped {', '.join(stopped)}"] * bool(stopped)
    said += [f"Could not be stopped yet: {', '.join(running)}"] * bool(running)
    if result is None:
        title = said.pop(0) if said else "No sandbox is running for this notebook"
        result = Result({"stopped": [], "stopping": []}, Card(title))
    assert result.card
    result.data["stopped"] += stopped
    result.data["stopping"] += running
    result.card.notes += [f"{each}." for each in said]
    if running and _KEEPS_TRYING not in result.card.notes:
        result.card.notes.append(_KEEPS_TRYING)
    return result


def _reason(call: Call) -> Reason:
    return Reason.FORCED if call.has("force") else Reason.STOP


async def stop_other(call: Call, record: Record) -> Result:
    """End a sandbox that is not this process's current one."""
    if job := record.job and read_job(record.job):
        await cancel_job(call, job)
        return _stopped(call, record.id, record.target, [], persistent=record.machine.persistent, kept=False)
    if record.job:
        record.update(job="")  # The job's folder has been deleted.
    ended = await end_recorded(call.session, record, _reason(call), delete_machine=call.has("delete"))
    return _stopped(call, record.id, record.target, [], persistent=record.machine.persistent, kept=not ended)


async def _stop(call: Call) -> Result:
    supervisor = call.supervisor
    if any(each.id == call.get("id") and not each.sandbox for each in supervisor.prepared.values()):
        # It may not even be on record yet.
        return _with_others(None, await supervisor.stop_prepared(call["id"]))
    sandbox, named = await supervisor.started(), find_record(call["id"]) if call.has("id") else None
    only = named.id if named else None
    warm = [] if only and call.has("delete") else await supervisor.bursts.stop(only, _reason(call))
    warm += [] if only and call.has("delete") else await supervisor.stop_prepared(only)
    if sandbox and only in (None, sandbox.id):
        before = await moves.stop(supervisor, _reason(call), delete_machine=call.has("delete"))
        kept = sandbox.phase is Phase.DETACHED and sandbox.is_kept
        result = _stopped(
            call, sandbox.id, sandbox.target, way_back(before), persistent=sandbox.is_persistent, kept=kept
        )
        return _with_others(result, warm)
    if named and not warm:
        return await stop_other(call, named)
    return _with_others(None, warm)


DETACH = Command(
    "detach",
    "leave this sandbox running on its own",
    _detach,
    (Argument("duration", optional=True),),
    (Flag("for", "how long: by default 1h where it is billed, else 24h", "DURATION", aliases=("--ttl",)),),
)
STOP = Command(
    "stop",
    "end this sandbox, or another",
    _stop,
    (Argument("id", "sandbox", optional=True),),
    (
        Flag("delete", "also delete a machine that you named, which otherwise stays"),
        Flag("force", "end it even if variables or files can't come home first"),
    ),
)
COMMANDS = (
    Command("list", "the live sandboxes, strays, and projects' folders on machines", _list, only_looks=True),
    DETACH,
    Command(
        "attach",
        "go back to a sandbox that was left running",
        _attach,
        (Argument("id", "sandbox"),),
        (Flag("force", "take it even if another kernel is using it"),),
    ),
    STOP,
)
