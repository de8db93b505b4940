"""The states that this kernel's cells went through, and where each may be had back."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

_MAX_STEPS = 200


@dataclass(eq=False)
class Step:
    """The variables after a cell, or after a command that replaced them."""

    cell: int
    blank: bool = False
    """A new kernel, which takes no saving to get back."""
    snapshot_id: str | None = None
    """Saved in the host's store."""
    trusted: bool = False
    """The user has let that snapshot load on this computer."""
    id: str = field(default_factory=lambda: os.urandom(6).hex())
    sandbox_id: str | None = None
    """The sandbox whose agent knows it by `id`, and so may have an autosave of it."""
    is_autosaved: bool = False
    """That agent has said that it has one."""

    @property
    def is_at_home(self) -> bool:
        return self.blank or self.snapshot_id is not None

    @property
    def is_saved(self) -> bool:
        return self.is_at_home or self.is_autosaved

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
            half = _MAX_STEPS // 2
            self.steps[:-half] = [step for step in self.steps[:-half] if step.is_saved][-half // 2 :]

    def saved_as(self, snapshot_id: str) -> None:
        """The present state is in this snapshot too."""
        self.present.snapshot_id = snapshot_id

    def moved_as(self, snapshot_id: str, *, trusted: bool) -> None:
        """The present state has moved to another runtime in this snapshot."""
        self.present.snapshot_id, self.present.blank, self.present.trusted = snapshot_id, False, trusted

    def rewind(self, step: Step) -> None:
        """Make `step` the present."""
        del self.steps[self.steps.index(step) + 1 :]
