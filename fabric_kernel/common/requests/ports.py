"""TCP connections to the sandbox's loopback."""

from fabric_kernel.common.requests.declarations import Request


@Request
def network() -> str:
    """A name that two processes share if, and only if, they have the same loopback."""


@Request
def connect(*, port: int) -> None:
    """Carry one connection's bytes both ways."""
