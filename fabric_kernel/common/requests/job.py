"""A cell that runs without a host. Its output, results and end are written in the sandbox first."""

from typing import Any, Literal, TypedDict

from fabric_kernel.common.requests.declarations import Request, operation
from fabric_kernel.common.requests.packages import Package
from fabric_kernel.common.requests.shell import Parcel

MAX_OUTPUT = 1 << 30


class Parking(TypedDict):
    """How a machine whose disk ends with it can end without a host, and lose nothing."""

    folder: str
    """On a volume that outlasts the machine."""
    lease_command: list[str]
    """Run there with a number as one more argument, it ends the machine in that many seconds."""


class Order(TypedDict):
    cell: str
    """The id of the `execute_request` that follows."""
    outputs: list[str]
    plain: bool
    """Also write each output as plain data, for a shell that must not load anything else."""
    seconds: float | None
    """How long until the sandbox's time is up. The job is stopped early enough to save its results."""
    is_launched: bool
    """The user's launcher made the machine. If its disk is temporary, the agent must wait for a host."""
    parking: Parking | None


class Results(TypedDict):
    saved: dict[str, Any]
    packages: list[Package]
    parcels: dict[str, Parcel | None]


class End(TypedDict):
    status: Literal["done", "failed", "cancelled", "lost"]
    reason: str
    seconds: float
    results: Results | None


@Request
def expect(*, order: Order) -> None:
    """Send the agent's process id when the cell may be sent, and answer when it has arrived."""


@Request
def read(*, offset: int, follow: bool) -> End | None:
    """Send the output from this byte on: lines of JSON, each a Jupyter message's type and content.

    With `follow`, go on until the job has ended. Without, answer None if it has not.
    """


@Request
def unpark(*, folder: str) -> str | None:
    """Put back what an earlier machine parked, and send pages of `(path, stamp there, stamp here)`.

    Answer with what tells the workspace from others, or None if nothing was parked.
    """


@Request
def cancel(*, grace: float) -> None:
    """Interrupt the cell once, and kill its kernel if it still runs after that many seconds."""


@operation("agent.job.imports")
def install_imports(*, code: str) -> None:
    """Have the offered packages installed that the cell, its inputs or the project's modules import."""
