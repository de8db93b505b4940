"""HTTP and HTTPS from the sandbox, by way of a proxy on the host."""

from typing import Literal, TypedDict

from fabric_kernel.common.requests.declarations import Request


class Decision(TypedDict, total=False):
    """The host's answer to each of a connection's first pieces."""

    do: Literal["read on", "carry", "connect"]
    """`connect` leaves the host out. Two messages follow it: one for the client, then one for the server."""
    host: str
    port: int


@Request
def listen(*, port: int, login: str, bypass: list[str], certificates: str, patience: float) -> dict[str, str]:
    """Listen on loopback, at `port` if it is free, and point the environment of cells there.

    Cells are to trust `certificates` too. After `patience` seconds without a host, requests fail.
    Returns the machine's own proxy settings, by scheme. Asking again changes nothing.
    """


@Request
def accept() -> None:
    """Wait for one connection, and carry its bytes both ways."""
