"""`output`: what a recent cell gave, for a page that was closed or reloaded meanwhile."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator

from fabric_kernel.commands.cards import Card
from fabric_kernel.commands.cells import Line, split_cell
from fabric_kernel.commands.replay import Replay
from fabric_kernel.commands.spec import Argument, Call, Command, Result
from fabric_kernel.errors import FabricError, NotFoundError, UsageError
from fabric_kernel.jobs.output import Output, checked, joined
from fabric_kernel.supervisor import outputs
from fabric_kernel.supervisor.outputs import CellOutput

_LEFT_OUT = (
    f"\nFabric: Output is left out here. Of each cell, the first {outputs.FIRST_TEXT >> 10} KiB and the last "
    f"{outputs.LAST_TEXT >> 20} MiB of text are kept, and the last {outputs.MAX_DISPLAYS:,} displays within "
    f"{outputs.MAX_DISPLAY_BYTES >> 20} MiB.\n"
)


class _Reader:
    """Each call of `new` goes on where the last one stopped."""

    def __init__(self, cell: CellOutput) -> None:
        self.has_gaps = self.has_any = False
        self._cell, self._place = cell, 0

    def new(self) -> Iterator[Output]:
        return joined(self._outputs())

    def _outputs(self) -> Iterator[Output]:
        is_in_gap = False
        for entry in self._cell.after(self._place):
            self._place, self.has_any = entry.place, True
            if entry.kind != outputs.LEFT_OUT:
                is_in_gap = False
                with contextlib.suppress(ValueError, RecursionError):
                    if output := checked(entry.kind, json.loads(entry.content.decode(errors="replace"))):
                        yield output
            elif not is_in_gap:
                self.has_gaps = is_in_gap = True
                yield Output("stream", {"name": "stderr", "text": _LEFT_OUT})


def _only_asks(call: Call, cell: CellOutput) -> bool:
    """Whether it has nothing but commands such as `status`, or slips in them."""
    assert call.command_of
    try:
        pieces = split_cell(cell.commands)
    except FabricError:
        return False
    for piece in pieces:
        with contextlib.suppress(UsageError):
            if not (isinstance(piece, Line) and call.command_of(piece).only_looks):
                return False
    return bool(pieces)


def _chosen(call: Call, cells: list[CellOutput]) -> CellOutput:
    text = call.get("cell")
    if text is None:
        found = next((cell for cell in cells if cell.is_main and not _only_asks(call, cell)), None)
    elif number := re.fullmatch(r"(?:In)?\[?([0-9]{1,9})\]?:?", text):
        found = next((cell for cell in cells if cell.number == int(number[1])), None)
    else:
        raise UsageError(f"'{text[:80]}' is not a cell's number. Give the one in its prompt, such as 12.")
    if found:
        return found
    if text is None or not cells:
        raise NotFoundError("No cell's output is kept yet: this kernel has run none in a sandbox.")
    raise NotFoundError(
        f"No output is kept for cell {text}. Fabric has that of cells {cells[-1].number} to "
        f"{cells[0].number} that ran in a sandbox: the last {outputs.MAX_CELLS:,} of this kernel, within "
        f"{outputs.MAX_TOTAL >> 20} MiB."
    )


async def _output(call: Call) -> Result:
    kept = call.supervisor.frontend.outputs
    own = None if call.is_beside_a_cell else kept.current
    if own and _only_asks(call, own):
        kept.forget(own)  # Or copies would displace the originals.
    cell = _chosen(call, [each for each in kept.newest_first() if each is not own])
    reader = _Reader(cell)
    replay = Replay(call, reader.new)
    if call.may_wait and not cell.ended.is_set():
        with call.frontend.taking_prompts():
            await replay.during(cell.ended.wait())
    else:
        await replay.catch_up()
    data = {"cell": cell.number, "running": not cell.ended.is_set(), **replay.data()}
    data["truncated"] |= reader.has_gaps
    if data["running"]:
        return Result(data, Card(f"Cell {cell.number} is still running"))
    return Result(data, None if reader.has_any else Card(f"Cell {cell.number} gave no output"))


COMMANDS = (
    Command(
        "output",
        "show again what the last cell gave, or the one with that number",
        _output,
        (Argument("cell", "cell", optional=True),),
        only_looks=True,
    ),
)
