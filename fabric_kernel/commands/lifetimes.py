"""`list`, `detach`, `attach` and `stop`: live sandboxes."""

from __future__ import annotations

import os
import time
from typing import Any

from fabric_kernel.commands.cards import Card, Table, facts
from fabric_kernel.commands.reports import way_back
from fabric_kernel.commands.spec import Argument, Call, Command, Flag, Result
from fabric_kernel.commands.status import describe, runtime_facts
from fabric_kernel.config.quantities import parse_duration
from fabric_kernel.reporter import format_duration
from fabric_kernel.sandbox.lifetime.ending import stays_running
from fabric_kernel.sandbox.lifetime.expiry import time_when_detached
from fabric_kernel.sandbox.lifetime.inventory import Inventory, describe_record, take_inventory
from fabric_kernel.sandbox.lifetime.record import Record, find_record
from fabric_kernel.sandbox.lifetime.release import stop_recorded
from fabric_kernel.supervisor import moves


def time_to_keep(record: Record, stated: str | None) -> float:
    return parse_duration(stated) if stated else time_when_detached(record)


def unasked(found: Inventory) -> list[str]:
    return [f"{name} could not be asked for strays. {why}" for name, why in found.problems.items()]


def _list_card(sandboxes: list[dict[str, Any]], notes: list[str]) -> Card:
    def ends(each: dict[str, Any]) -> str:
        if each["status"] in ("stray", "gone"):
            return "with `fabric gc`"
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
    table = Table(("id", "on", "status", "age", "ends"), rows)
    return Card("Sandboxes" if rows else "No sandbox is running", [table], notes)


async def _list(call: Call) -> Result:
    sandbox = await call.supervisor.started()
    current = sandbox and sandbox.id
    call.session.reporter.progress("Asking the providers")
    found = await take_inventory(call.session.root)
    sandboxes = [each | {"current": each["id"] == current} for each in found.describe()]
    return Result({"sandboxes": sandboxes, "problems": found.problems}, _list_card(sandboxes, unasked(found)))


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
    seconds = time_to_keep(sandbox.record, call.get("duration") or call.get("for"))
    return detached(await moves.detach(call.supervisor, seconds))


async def _attach(call: Call) -> Result:
    record, supervisor = find_record(call["id"]), call.supervisor
    if (sandbox := await supervisor.started()) and sandbox.id == record.id:
        return Result(await describe(supervisor), Card(f"Cells already run in sandbox {record.id}"))
    notes = way_back(await moves.attach(supervisor, record, force=call.has("force")))
    if supervisor.sandbox and supervisor.sandbox.kernel.busy_on_arrival:
        notes.insert(
            0, "A cell is still running there. Its output goes on here, and later cells wait for it."
        )
    data = await describe(supervisor)
    return Result(
        data, Card(f"Cells now run on {record.target.label}", [facts(**runtime_facts(data))], notes)
    )


def _stopped(call: Call, record: Record, notes: list[str]) -> Result:
    if record.machine.persistent and not call.has("delete"):
        notes = [stays_running(record), *notes]
    data = {"stopped": [record.id], "id": record.id, "provider": record.target.provider, "status": "stopped"}
    return Result(data, Card(f"Sandbox {record.id} on {record.target.label} is stopped", notes=notes))


async def stop_other(call: Call, record: Record) -> Result:
    """End a sandbox that is not this process's current one."""
    await stop_recorded(call.session, record, even_persistent=call.has("delete"))
    return _stopped(call, record, [])


async def _stop(call: Call) -> Result:
    sandbox, named = await call.supervisor.started(), call.get("id")
    record = find_record(named) if named else sandbox.record if sandbox else None
    only = record.id if record and named else None
    warm = [] if only and call.has("delete") else await call.supervisor.bursts.stop(only)
    if record is None or record.id in warm:
        title = f"Stopped {', '.join(warm)}" if warm else "No sandbox is running for this notebook"
        return Result({"stopped": warm}, Card(title))
    if not (sandbox and sandbox.id == record.id):
        return await stop_other(call, record)
    before = await moves.stop(call.supervisor, even_persistent=call.has("delete"))
    result = _stopped(call, record, way_back(before))
    result.data["stopped"] += warm
    return result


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
    (Flag("delete", "also delete a machine that you named, which otherwise stays"),),
)
COMMANDS = (
    Command("list", "the live sandboxes, and strays", _list),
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
