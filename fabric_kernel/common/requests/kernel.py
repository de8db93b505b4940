"""The sandbox's ipykernel."""

from typing import Any, TypedDict

from fabric_kernel.common.requests.declarations import Request


class Started(TypedDict):
    count: int
    """The execution count of the last cell."""
    cell: str | None
    """The id of the cell that is running."""


class Activity(TypedDict):
    running: bool
    busy: bool
    children: int
    """How many processes cells and commands are running, or have left in the background."""


@Request
def start(*, fresh: bool = False) -> Started:
    """Start the kernel unless it runs. With `fresh`, end the one that runs first."""


@Request
def shut_down() -> bool:
    """Let the kernel exit as Jupyter does, so that exit handlers run. False if it had to be killed."""


@Request
def attach() -> None:
    """Exchange Jupyter messages until the host finishes, or another host attaches."""


@Request
def detach() -> None:
    """Let go of the attached host, from outside it. Output is kept for the next."""


@Request
def mark() -> None:
    """Put a mark behind the output so far, by which the host knows that it has caught up."""


@Request
def interrupt(*, cells: list[str] | None = None) -> None:
    """Stop these cells, even those that have not begun. Without any, stop whatever runs."""


@Request
def activity() -> Activity:
    """Whether the kernel runs, and whether it is running a cell."""


@Request
def until_idle() -> None:
    """Answer once no cell runs."""


@Request
def operate(*, function: str, params: dict[str, Any]) -> Any:
    """Carry an `Operation` to the kernel. Messages are its lines of progress."""
