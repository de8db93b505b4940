"""How the commands that move state tell what moved, and what did not."""

from __future__ import annotations

import dataclasses
import re
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fabric_kernel import stopwatch
from fabric_kernel.commands.cards import Card, Table, facts
from fabric_kernel.commands.spec import Call, Result
from fabric_kernel.commands.status import describe, runtime_facts
from fabric_kernel.migration.delivery import Moved
from fabric_kernel.reporter import format_bytes, format_duration, some_of

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest

_MAX_LOSSES = 50
_MAX_SOURCE = 60


def seconds_since(started: float) -> float:
    return round(time.monotonic() - started, 3)


def losses(not_carried: Sequence[dict[str, Any]], caption: str = "Not carried") -> Table:
    rows = [(entry["name"], entry["reason"], _origin(entry)) for entry in not_carried[:_MAX_LOSSES]]
    if len(not_carried) > _MAX_LOSSES:
        rows.append((f"and {len(not_carried) - _MAX_LOSSES:,} more", "`--json` lists them all", ""))
    return Table(("name", "why", "made by"), rows, caption)


def _origin(entry: dict[str, Any]) -> str:
    """The cell, and the line of it that most likely made the variable."""
    lines, name = str(entry.get("source") or "").strip().splitlines(), re.escape(entry["name"])
    binding = re.compile(rf"(?<![\w.]){name}\b[\w, ]*=(?!=)|\b(as|def|class|for) {name}\b")
    line = next((line for line in lines if binding.search(line[:500])), lines[0] if lines else "")
    line = " ".join(line.replace("`", "'").split())
    line = line if len(line) <= _MAX_SOURCE else f"{line[: _MAX_SOURCE - 1]}…"
    cell = f"cell {entry['cell']}" if entry.get("cell") else ""
    return ": ".join(filter(None, (cell, line and f"`{line}`")))


def skipped_files(skipped: Sequence[dict[str, str]]) -> Table:
    rows = [(each["name"], each["reason"]) for each in skipped[:_MAX_LOSSES]]
    more = [(f"and {len(skipped) - _MAX_LOSSES:,} more", "")] if len(skipped) > _MAX_LOSSES else []
    return Table(None, rows + more, "Skipped files")


def way_back(before: Manifest | None) -> list[str]:
    """By its id, since the next such command takes its name."""
    if before is None:
        return []
    also = f", as does `%fabric restore {before.name}` until the next time" if before.name else ""
    return [f"`%fabric restore {before.id}` brings back the earlier state{also}."]


async def report_move(
    call: Call,
    title: str,
    moved: Moved,
    started: float,
    before: Manifest | None = None,
    *,
    arrived: bool,
    only_files: bool = False,
) -> Result:
    """`arrived` says that cells run in another runtime now, which the card then describes."""
    status, seconds = await describe(call.supervisor), seconds_since(started)
    data = (
        status | dataclasses.asdict(moved) | {"seconds": seconds, "previous_snapshot": before and before.id}
    )
    parts = data["seconds_by_part"] = stopwatch.seconds_by_part()
    times = ", ".join(f"{part} {format_duration(took)}" for part, took in parts.items())
    summary = facts(
        **(runtime_facts(status) if arrived else {}),
        variables=some_of(moved.carried) or ("unchanged" if only_files and not arrived else "none"),
        **{f"files_{kind}": some_of(paths) for kind, paths in moved.files.items()},
        sent=f"{format_bytes(moved.bytes_sent)} in {format_duration(seconds)}" if arrived else None,
        time=times if arrived else None,
    )
    notes = [*moved.notices, *way_back(before)]
    if moved.files.get("kept"):
        notes.insert(
            0, "The kept files changed outside this notebook's cells. `--files all` rewinds them too."
        )
    if call.has("json"):
        for notice in moved.notices:
            call.session.reporter.notice(notice)
    return Result(data, Card(title, [summary, losses(moved.not_carried)], notes))
