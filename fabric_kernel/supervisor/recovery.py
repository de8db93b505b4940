"""What the next cell does after a crash, or when the sandbox is no longer there."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fabric_kernel.config.target import Target
from fabric_kernel.errors import DetachedError, FabricError, SandboxGoneError
from fabric_kernel.migration.capture import Moved, check_trust, deliver, describe_load
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime import ending
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime
from fabric_kernel.supervisor.history import Step

if TYPE_CHECKING:
    from fabric_kernel.supervisor.supervisor import Supervisor


async def load_step(supervisor: Supervisor, step: Step, runtime: Runtime, *, trust: bool = False) -> Moved:
    session = supervisor.session
    if step.held:
        return describe_load(await runtime.load(step.held))
    if step.snapshot_id is None:
        await runtime.clear()
        return Moved()
    manifest = await asyncio.to_thread(session.store.find, session.root, step.snapshot_id)
    check_trust(manifest.untrusted and not step.trusted, runtime.label, trust)
    return await deliver(session, manifest, runtime)


def outlook(supervisor: Supervisor) -> str:
    step = supervisor.history.newest_saved()
    if step is None or step.blank:
        return "The next cell runs in a new kernel, with no variables, since no autosave had been made."
    return f"The next cell runs in a new kernel, with {step}."


def _losses(moved: Moved) -> str:
    names = ", ".join(entry["name"] for entry in moved.not_carried)
    return f" These could not be brought back: {names}." if names else ""


async def after_crash(supervisor: Supervisor, sandbox: LiveSandbox) -> None:
    """Start a new kernel with the last autosave. If this is interrupted, the next cell begins it again."""
    reporter, step = supervisor.session.reporter, supervisor.history.newest_saved()
    cause = f"The kernel {sandbox.kernel.death or 'had ended'}."
    reporter.progress("Starting a new kernel")
    try:
        await sandbox.start_kernel(fresh=True)
        moved = await load_step(supervisor, step, sandbox) if step and not step.blank else None
    except asyncio.CancelledError:
        sandbox.kernel.running = False
        raise
    except FabricError as error:
        if sandbox.link.failure or step is None or step.blank:
            raise
        await sandbox.start_kernel(fresh=True)
        supervisor.history.push(Step(supervisor.cell, blank=True))
        reporter.notice(f"{cause} This is a new one with no variables, since {step} did not load: {error}")
    else:
        if step:
            supervisor.history.rewind(step)
        state = f"{step} from the autosave.{_losses(moved)}" if moved else "no variables."
        reporter.notice(f"{cause} This is a new one, with {state}")
    supervisor.autosaver.unchanged()
    await supervisor.welcome(sandbox)


class Absence(ABC):
    @abstractmethod
    def describe(self, supervisor: Supervisor) -> str:
        """Why there is no sandbox, and the way on."""

    @abstractmethod
    async def resolve(self, supervisor: Supervisor) -> None:
        """Make ready for a cell, or raise why none can run."""


@dataclass
class Gone(Absence):
    """Cells fail until the user chooses where to go on: a new sandbox may cost money."""

    target: Target
    cause: FabricError

    def describe(self, supervisor: Supervisor) -> str:
        way_on = f"`%fabric use {self.target.label}` starts a new one."
        saved = [step for step in supervisor.history.steps if step.snapshot_id]
        if saved:
            way_on = (
                f"`%fabric restore {saved[-1].snapshot_id}` brings back {saved[-1]} in a new sandbox on "
                f"{self.target.label}; add `--on TARGET` for another place."
            )
        return f"{self.cause} {way_on}"

    def error(self, supervisor: Supervisor) -> FabricError:
        return SandboxGoneError(self.describe(supervisor))

    async def resolve(self, supervisor: Supervisor) -> None:
        raise self.error(supervisor)


@dataclass
class Detached(Absence):
    """Another process took the sandbox. One cell says so, lest it run somewhere unexpected."""

    sandbox_id: str

    def describe(self, supervisor: Supervisor) -> str:
        return (
            f"Sandbox {self.sandbox_id} was detached from this notebook. `%fabric attach {self.sandbox_id}` "
            "goes back to it; the next cell otherwise runs without its variables."
        )

    async def resolve(self, supervisor: Supervisor) -> None:
        supervisor.absence = None
        raise DetachedError(self.describe(supervisor))


@dataclass
class Parked(Absence):
    """It was saved and stopped, to end its bill or ahead of its time limit. The next cell brings it back."""

    target: Target
    step: Step
    reason: str
    catalog: dict[str, object]

    def describe(self, supervisor: Supervisor) -> str:
        return f"The sandbox was saved and stopped {self.reason}. The next cell brings it back."

    async def resolve(self, supervisor: Supervisor) -> None:
        await supervisor.settled()  # The last files of the one before must be home.
        sandbox = await startup.create(supervisor.session, self.target)
        try:
            await sandbox.offer(self.catalog)
            moved = await load_step(supervisor, self.step, sandbox)
        except BaseException:
            await ending.discard(sandbox)
            raise
        await supervisor.switch(sandbox, None)
        supervisor.session.reporter.notice(
            f"The sandbox had been stopped {self.reason}. It is back, with its variables.{_losses(moved)}"
        )
