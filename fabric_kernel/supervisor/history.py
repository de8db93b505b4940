"""The states that this kernel's cells went through, and which of them can be had back."""

from __future__ import annotations

from dataclasses import dataclass

from fabric_kernel.sandbox.runtime import Saved

_MAX_STEPS = 200


@dataclass(eq=False)
class Step:
    """The variables after a cell, or after a command that replaced them."""

    cell: int
    blank: bool = False
    """A new kernel, which takes no saving to get back."""
    held: Saved | None = None
    """Saved in the current runtime, which keeps it until it is released."""
    snapshot_id: str | None = None
    """Saved in the host's store."""
    trusted: bool = False
    """The user has let that snapshot load on this computer."""

    @property
    def is_saved(self) -> bool:
        return self.blank or self.held is not None or self.snapshot_id is not None

    def __str__(self) -> str:
        return "an empty kernel" if self.blank else f"the state after cell {self.cell}"


class History:
    def __init__(self, *, blank: bool = True) -> None:
        """`blank` says that the kernel begins with no variables."""
        self.steps = [Step(0, blank=blank)]
        """Oldest first. The last is the present."""

    @property
    def present(self) -> Step:
        return self.steps[-1]

    def push(self, step: Step) -> None:
        self.steps.append(step)
        if len(self.steps) > _MAX_STEPS:
            # The last two say whether `undo` can go back exactly one cell.
            self.steps[:-2] = [step for step in self.steps[:-2] if step.is_saved][-_MAX_STEPS // 2 :]

    def saved_as(self, snapshot_id: str) -> None:
        """The present state is in this snapshot too."""
        self.present.snapshot_id = snapshot_id

    def moved_as(self, snapshot_id: str, *, trusted: bool) -> None:
        """The present state has moved to another runtime in this snapshot."""
        self.present.snapshot_id, self.present.blank, self.present.trusted = snapshot_id, False, trusted

    def newest_saved(self, *, before_present: bool = False) -> Step | None:
        steps = self.steps[:-1] if before_present else self.steps
        return next((step for step in reversed(steps) if step.is_saved), None)

    def rewind(self, step: Step) -> list[Step]:
        """Make `step` the present, and return those that came after it."""
        after = self.steps.index(step) + 1
        dropped, self.steps[after:] = self.steps[after:], []
        return dropped

    def leave_runtime(self) -> None:
        """What only the runtime held is lost with it."""
        for step in self.steps:
            step.held = None
