"""How a sandbox is set up, and when it ends."""

from fabric_kernel.common.requests.declarations import Request


@Request
def configure(*, env: dict[str, str], secret: list[str], folder: str) -> None:
    """Set the environment of cells, the names in it that are secret, and their folder in the workspace."""


@Request
def end_after(*, seconds: float | None) -> None:
    """End the sandbox's processes then, even if no host is left to do it. None takes that back."""


@Request
def stop() -> None:
    """End the sandbox. Once the agent sends a message, only the agent is left, and it exits at once."""
