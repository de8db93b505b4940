"""Saved variables in a sandbox, and their way to and from the host."""

from typing import Any

from fabric_kernel.common.requests.declarations import Request, operation


@Request
def save(*, pin: str, names: list[str] | None) -> dict[str, Any]:
    """Save these variables, or all of them, and keep their chunks until `pin` is released."""


@Request
def load(*, saved: dict[str, Any], replace: bool) -> dict[str, Any]:
    """Load saved variables whose chunks are in the sandbox, and report what came back."""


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
