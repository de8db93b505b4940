"""Saved variables in a sandbox, and their way to and from the host."""

from typing import Any, TypedDict

from fabric_kernel.common.requests.declarations import Request, operation


class Step(TypedDict):
    """A state in the notebook's history. A cell's metadata names the one it makes, under `fabric.step`."""

    id: str
    cell: int
    order: int
    """Grows with each request, so that one which a cell has overtaken can be ignored."""
    disk_limit: int
    """How many bytes the autosaves may take."""
    keep_as: str | None
    """On a machine whose disk lasts, the name under which the newest autosave outlives the sandbox."""


class AutosaveSummary(TypedDict):
    serial: int
    """Tells one autosave of a step from the next."""
    bytes: int


class AutosaveNews(TypedDict):
    saved: dict[str, AutosaveSummary]
    """By the step's id."""
    problems: dict[str, str]
    """By topic, why autosaves are skipped or leave something out."""


class Autosave(TypedDict):
    step: str
    cell: int
    serial: int
    saved: dict[str, Any]
    """It may have `bindings`: numbers and short texts, by name, to bind once the rest has loaded."""


class Outcome(TypedDict, total=False):
    """One attempt at an autosave. It has one of these keys."""

    saved: dict[str, Any]
    too_large: bool
    thread: str
    """The name of a thread that a save would disturb."""
    error: str


@Request
def autosaves() -> None:
    """Send `AutosaveNews` now and after each change, until the host cancels."""


@Request
def autosave_as(*, step: Step) -> None:
    """The kernel's present state, which no cell made, is this step. Save it in a pause."""


@Request
def autosave_of(*, pin: str, step: str | None) -> Autosave | None:
    """Finish and pin the autosave of this step, or the newest that can be had. None if there is none."""


@Request
def recall(*, pin: str, name: str) -> Autosave | None:
    """Pin the autosave that an earlier sandbox left on this machine under this name."""


@Request
def save_last(*, even_if_saved: bool) -> None:
    """The kernel is about to exit. Make its state the newest autosave, whole and whatever its size."""


@Request
def save(*, pin: str, names: list[str] | None) -> dict[str, Any]:
    """Save these variables, or all of them, and keep their chunks until `pin` is released."""


@Request
def load(*, saved: dict[str, Any], replace: bool) -> dict[str, Any]:
    """Load saved variables whose chunks are in the sandbox, and report what came back.

    With `keeps_unsaved` in `saved`, a variable that the save left out stays, unless it was bound again since.
    So do those that `keep` names, if the save has none of that name.
    """


@Request
def release(*, pin: str) -> None:
    """Let the sandbox drop the chunks that this pin keeps."""


@Request
def room() -> int | None:
    """The bytes of memory that the sandbox can still use, if it can tell."""


@Request
def give(*, pin: str, chunks: list[str]) -> None:
    """Say where these chunks are, and keep them there until the host finishes. Send them if it asks."""


@Request
def take(*, pin: str, chunks: list[str]) -> None:
    """Say which of these are missing. The host sends them, or puts their packs in the folder."""


@operation("agent.chunks.operations")
def save_variables(*, names: list[str] | None) -> dict[str, Any]:
    """The kernel's part of `save`. If it is cancelled, the next save finds what this one wrote."""


@operation("agent.chunks.operations")
def load_variables(*, saved: dict[str, Any], replace: bool) -> dict[str, Any]:
    """The kernel's part of `load`."""


@operation("agent.chunks.autosave_operations")
def freeze(*, agent_pid: int, folder: str, limit: int) -> int | None:
    """Start a copy of the kernel that waits to save into `folder`, and return its process id if one can."""


@operation("agent.chunks.autosave_operations")
def save_unnoticed(*, limit: int) -> Outcome:
    """Save the live objects, leaving out those that a save could change or that would delay a cell."""


@operation("agent.chunks.autosave_operations")
def warm_up() -> None:
    """Do the imports and the reading of new cells that every later copy would otherwise repeat."""
