"""`rebuild`: runs again the statements that made the variables which a move could not carry."""

from __future__ import annotations

from typing import Any

from fabric_kernel.commands.cards import Card, Table
from fabric_kernel.commands.spec import Argument, Call, Command, Flag, Result
from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.reporter import some_of


async def rebuild(call: Call, names: list[str], *, dry_run: bool = False) -> Result:
    """Without `names`, all that the last handoff or restore lost."""
    supervisor = call.supervisor
    runtime = await supervisor.ready()
    done = await runtime.operate(shell_requests.rebuild, names=names, dry_run=True)
    if done["statements"] and not dry_run:
        call.session.reporter.progress(f"Making {some_of(done['rebuilt'])} again")
        if runtime is supervisor.host:
            supervisor.host_code_begins(supervisor.cell)
        else:
            supervisor.code_begins()
        done = await runtime.rebuild(names)
    refused = done["refused"]
    data: dict[str, Any] = {"rebuilt": done["rebuilt"], "not_rebuilt": sorted(refused), "reasons": refused}
    data |= {"statements": done["statements"], "notices": done["notices"], "dry_run": dry_run}
    lines = [
        (f"cell {each['cell']}" if each["cell"] and not number else "", f"`{line}`" if line.strip() else "")
        for each in done["statements"]
        for number, line in enumerate(each["source"].replace("`", "'").splitlines())
    ]
    tables = [
        Table(None, lines, "Would run" if dry_run else "Ran again"),
        Table(("name", "why"), sorted(refused.items()), "Not rebuilt"),
    ]
    if done["rebuilt"]:
        title = f"{'Would rebuild' if dry_run else 'Rebuilt'} {some_of(done['rebuilt'])}"
    else:
        title = "Nothing was rebuilt" if refused else "No variable is waiting to be rebuilt"
    return Result(data, Card(title, tables, done["notices"]))


async def after_handoff(call: Call, moved: Result) -> Result:
    """Rebuild what a handoff lost, and add that to its result."""
    data, card = await rebuild(call, [])
    data["notices"] = [*moved.data.get("notices", ()), *data["notices"]]
    assert card and moved.card
    if data["rebuilt"] or data["not_rebuilt"]:
        moved.card.tables += card.tables
        moved.card.notes += [f"{card.title}.", *card.notes]
    del data["dry_run"]
    return Result(moved.data | data, moved.card)


async def _rebuild(call: Call) -> Result:
    names = [name for word in call.values.get("name", ()) for name in word.split(",") if name]
    return await rebuild(call, names, dry_run=call.has("dry-run"))


COMMANDS = (
    Command(
        "rebuild",
        "run again the statements that made the variables which could not be carried",
        _rebuild,
        (Argument("name", optional=True, repeats=True),),
        (Flag("dry-run", "only show the statements"),),
    ),
)
