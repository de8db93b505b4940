"""Why a notebook has no sandbox, in the cases where the next cell must not simply start a new one."""

from __future__ import annotations

from dataclasses import dataclass

from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError
from fabric_kernel.supervisor.history import History, Step


@dataclass(frozen=True)
class Gone:
    """Cells fail until the user chooses where to go on: a new sandbox may cost money."""

    target: Target
    cause: FabricError
    kept_id: str | None = None
    """Restores the last autosave on its machine, which may be newer than those that came home."""
    last_snapshot: str | None = None
    """The name of the snapshot that its ending takes, of variables that no other has."""

    def describe(self, history: History) -> str:
        way_on = f"`%fabric use {self.target.label}` starts a new one."
        saved = [step for step in history.steps if step.snapshot_id]
        if saved:
            way_on = (
                f"`%fabric restore {saved[-1].snapshot_id}` brings back {saved[-1]} in a new sandbox on "
                f"{self.target.label}; add `--on TARGET` for another target."
            )
        if self.last_snapshot:
            way_on += f" Its very last variables are being saved: `%fabric restore {self.last_snapshot}`."
        if self.kept_id:
            way_on += f" The machine may have a later autosave: `%fabric restore {self.kept_id}`."
        return f"{self.cause} {way_on}"


@dataclass(frozen=True)
class Detached:
    """The sandbox runs without this notebook. One cell fails to say so, lest it run somewhere unexpected."""

    sandbox_id: str

    def describe(self, history: History) -> str:
        return (
            f"Sandbox {self.sandbox_id} was detached from this notebook. `%fabric attach {self.sandbox_id}` "
            "goes back to it; the next cell otherwise runs without its variables."
        )


@dataclass(frozen=True)
class Parked:
    """The sandbox was idle, and was saved and stopped. The next cell brings it back."""

    target: Target
    step: Step
    reason: str
    catalog: dict[str, object]

    def describe(self, history: History) -> str:
        return f"The sandbox was saved and stopped {self.reason}. The next cell brings it back."


Absence = Gone | Detached | Parked
