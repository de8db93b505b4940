"""`use` and `handoff`: cells go on somewhere else."""

from __future__ import annotations

import dataclasses
import time

from fabric_kernel.commands import rebuild
from fabric_kernel.commands.cards import Card, counted, facts
from fabric_kernel.commands.lifetimes import time_to_keep
from fabric_kernel.commands.reports import losses, report_move, seconds_since, way_back
from fabric_kernel.commands.spec import TRUST, Argument, Call, Command, Flag, Result
from fabric_kernel.commands.status import describe, runtime_facts
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, UsageError
from fabric_kernel.migration.delivery import check_trust
from fabric_kernel.reporter import format_bytes, format_duration, some_of
from fabric_kernel.sandbox.startup import check_target
from fabric_kernel.supervisor import moves

_TARGET = (Argument("target", "target", optional=True),)
_NEW = Flag("new", "start a new sandbox even on the current target, which is then the default")
_NOTHING_MOVED = {"carried": [], "not_carried": [], "bytes_sent": 0, "seconds": 0.0}


async def _target(call: Call, *, fresh: bool = False) -> Target:
    if call.has("target"):
        target = await (call.fresh_target if fresh else call.target)(call["target"])
        return target if fresh or call.options else _as_prepared(call, target)
    if not call.has("new") or call.options:
        raise UsageError("TARGET is missing. Name one that `%fabric providers` lists, or give only --new.")
    sandbox = await call.supervisor.started()
    return dataclasses.replace(sandbox.target, name=None) if sandbox else await call.session.starting_target()


def _as_prepared(call: Call, target: Target) -> Target:
    """The options given to `prepare` need not be repeated, unless the limit on the network has changed."""
    now = getattr(call.supervisor.sandbox, "target", None)
    for prepared in call.supervisor.prepared.values():
        if not prepared.is_over and (prepared.name, prepared.source_target) == (call["target"], now):
            return prepared.target
    return target


async def _already_there(call: Call, target: Target) -> Result | None:
    if not await moves.is_current(call.supervisor, target) or (call.has("new") and target != moves.HOST):
        return None
    notes = [] if target == moves.HOST else ["`--new` starts another sandbox there."]
    card = Card(f"Cells already run on {target.label}", notes=notes)
    return Result(await describe(call.supervisor) | _NOTHING_MOVED | {"changed": False}, card)


async def _use(call: Call) -> Result:
    started, target = time.monotonic(), await _target(call, fresh=True)
    if unchanged := await _already_there(call, target):
        return unchanged
    before = await moves.use(call.supervisor, target)
    data = await describe(call.supervisor)
    data |= {"changed": True, "seconds": seconds_since(started), "previous_snapshot": before and before.id}
    return Result(
        data, Card(f"Cells now run on {target.label}", [facts(**runtime_facts(data))], way_back(before))
    )


async def _handoff(call: Call) -> Result:
    started, target = time.monotonic(), await _target(call)
    if call.has("dry-run"):
        return await _dry_run(call, target, started)
    if unchanged := await _already_there(call, target):
        return await rebuild.after_handoff(call, unchanged) if call.has("rebuild") else unchanged
    old = call.supervisor.sandbox if call.has("keep") else None
    keep_for = time_to_keep(old.target, None) if old else None
    moved = await moves.handoff(
        call.supervisor, target, strict=call.has("strict"), trust=call.has("trust"), keep_old=keep_for
    )
    if old and keep_for:
        moved.notices.append(
            f"Sandbox {old.id} on {old.label} runs on for {format_duration(keep_for)}. "
            f"`%fabric attach {old.id}` goes back to it, and `%fabric stop {old.id}` ends it."
        )
    result = await report_move(call, f"Cells now run on {target.label}", moved, started, arrived=True)
    result.data["changed"] = True
    return await rebuild.after_handoff(call, result) if call.has("rebuild") else result


async def _dry_run(call: Call, target: Target, started: float) -> Result:
    plan = await moves.preview(call.supervisor)
    assert call.supervisor.current
    try:
        check_trust(call.supervisor.current.untrusted, target.provider, call.has("trust"))
        if target != moves.HOST and not check_target(call.session, target).local:
            await call.session.workspace(on_host=False).check_sendable(target.link)
    except FabricError as error:
        plan["notices"] = [*plan["notices"], f"As things stand, it would be refused. {error}"]
    summary = facts(
        variables=f"{some_of(plan['carried']) or 'none'} ({format_bytes(plan['bytes_variables'])})",
        files=f"{counted(plan['files'], 'file')} ({format_bytes(plan['bytes_files'])})",
        packages=some_of(plan["packages"]),
    )
    data = await describe(call.supervisor) | _NOTHING_MOVED | plan
    data |= {"dry_run": True, "changed": False, "seconds": seconds_since(started)}
    tables = [summary, losses(plan["not_carried"], "Would not be carried")]
    return Result(data, Card(f"A handoff to {target.label} would move", tables, plan["notices"]))


COMMANDS = (
    Command("use", "a new sandbox with the workspace and no variables", _use, _TARGET, (_NEW,), True),
    Command(
        "handoff",
        "a new sandbox with the same variables, files and packages",
        _handoff,
        _TARGET,
        (
            Flag("dry-run", "only report what would move, and its size"),
            Flag("strict", "stay unless every variable can move"),
            Flag("keep", "leave the old sandbox running"),
            Flag("rebuild", "then run again the statements that made what could not be carried"),
            _NEW,
            TRUST,
        ),
        takes_options=True,
    ),
)
