"""`undo`: back to the state before the last cell that changed something."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, NamedTuple

from fabric_kernel.errors import FabricError, UsageError
from fabric_kernel.migration.delivery import Moved, deliver
from fabric_kernel.sandbox.capture import take_snapshot
from fabric_kernel.sandbox.runtime import Runtime, Saved
from fabric_kernel.supervisor.history import Step
from fabric_kernel.supervisor.recovery import Found, find_step, load_step
from fabric_kernel.supervisor.supervisor import Supervisor

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest


class Undone(NamedTuple):
    step: Step
    """It is now the present."""
    moved: Moved
    before: Manifest
    """The snapshot of what was undone."""


async def undo(supervisor: Supervisor, to_cell: int | None, *, trust: bool) -> Undone:
    session, runtime = supervisor.session, await supervisor.ready()
    earlier = supervisor.history.steps[-2::-1]
    if not earlier:
        raise UsageError("There is nothing to undo: no cell has run. `%fabric snapshots` lists saved states.")
    if to_cell is not None and not (earlier := [step for step in earlier if step.cell == to_cell][:1]):
        raise UsageError(f"There is no earlier cell {to_cell}. {_nearest(supervisor)}".strip())
    before = None
    for step in earlier:
        async with find_step(session, step, runtime) as found:
            if found is None:
                raise _not_saved(supervisor, step)
            if before is None:
                taken = await take_snapshot(session, runtime, files=False, name="before-undo", kind="safety")
                before = taken.manifest
            assert before.variables
            if step is not earlier[-1] and await _is_same(found.saved, before.variables, runtime):
                continue
            moved = await _go_back(supervisor, step, found, before, runtime, trust)
        if step is not earlier[0]:
            moved.notices.insert(0, "It went past the cells since that changed no variable.")
        return Undone(step, moved, before)
    raise AssertionError("The last step is never passed.")


async def _go_back(
    supervisor: Supervisor, step: Step, found: Found, before: Manifest, runtime: Runtime, trust: bool
) -> Moved:
    try:
        moved = await load_step(supervisor.session, step, found, runtime, trust=trust)
    except asyncio.CancelledError:
        await deliver(supervisor.session, before, runtime)
        raise
    except FabricError:
        supervisor.saved_as(before)  # If the kernel died, recovery goes back to this.
        raise
    supervisor.history.rewind(step)
    supervisor.replaced(None)
    if found.saved is None and supervisor.sandbox:
        supervisor.frontend.kernel_changed()
        await supervisor.welcome(supervisor.sandbox)
    return moved


async def _is_same(then: Saved | None, now: Saved, runtime: Runtime) -> bool:
    """Whether no variable and no setting of the process differs. In doubt it says no."""
    if then is None or then.get("process_digest") != now.get("process_digest"):
        return False
    bound = then.get("bindings") or {}

    def contents(saved: Saved) -> dict[str, object]:
        digests = {name: variable.get("digest") for name, variable in saved["variables"].items()}
        lost = {entry["name"]: entry.get("cell") for entry in saved["not_carried"]}
        # `!` sets the exit code. Numbers and short texts that were only noted have no digest.
        return {name: each for name, each in (digests | lost).items() if name not in {*bound, "_exit_code"}}

    if contents(then) != contents(now):
        return False
    if any(now["variables"].get(name, {}).get("type") != type(bound[name]).__name__ for name in bound):
        return False
    return not bound or (await runtime.look_up(list(bound))).values == {n: str(v) for n, v in bound.items()}


def _not_saved(supervisor: Supervisor, step: Step) -> UsageError:
    if supervisor.current is supervisor.host:
        why = "cells on the host are not autosaved, so take a `%fabric snapshot` before a risky one"
    elif not supervisor.session.settings.autosave:
        why = "autosave is off"
    else:
        why = "autosave skipped it, or has dropped it since"
    way_on = _nearest(supervisor, before=step)
    return UsageError(f"The state after cell {step.cell} was not saved: {why}. {way_on}".strip())


def _nearest(supervisor: Supervisor, before: Step | None = None) -> str:
    steps = supervisor.history.steps
    steps = steps[: steps.index(before or steps[-1])]
    nearest = next((step for step in reversed(steps) if step.is_saved), None)
    return f"Undo can go back to {nearest}: `%fabric undo --to {nearest.cell}`." if nearest else ""
