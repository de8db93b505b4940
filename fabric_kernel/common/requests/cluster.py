"""A Dask cluster: its connections, its workers' processes, and its scheduler in the notebook's kernel."""

from typing import Literal, TypedDict

from fabric_kernel.common.requests.declarations import Request, operation

CONTROL_PORT = 0
"""Where the scheduler takes the host's orders. No connection between sandboxes leads there."""


class Member(TypedDict):
    """How one sandbox of a cluster reaches the others."""

    id: str
    shared_folder: str
    """A folder that isolated sandboxes of one engine all see, or ""."""
    network: str
    """Names the members that can reach each other's ports, or is ""."""
    certificate: str
    """With a `network`, the cluster's key and certificate as PEM."""


class WorkerSetup(TypedDict):
    member: Member
    scheduler: str
    threads: int | None
    memory: int | None
    neighbours: int
    """How many workers share this machine's processors and memory."""


class Dial(TypedDict):
    """A connection that waits for the host to carry it."""

    number: int
    to: str
    port: int


class Started(TypedDict):
    address: str
    dashboard_port: int
    modules: list[str]


class News(TypedDict):
    """From the scheduler. After `submits` or `has results`, Dask waits for the order `go on`."""

    event: Literal["state", "submits", "has results", "retired"]
    joined: list[str]
    """The sandboxes whose workers it has."""
    busy: bool
    submissions: int
    """Grows whenever the client sends work."""
    holds_results: bool
    modules: list[str] | None
    """What the notebook has imported, if that or its packages have changed."""


class Order(TypedDict, total=False):
    do: Literal["go on", "retire", "drop", "sync"]
    """`retire` moves results off these workers first. `sync`: not all members share one project folder."""
    ids: list[str]


@Request
def dials() -> None:
    """Send an empty message once ready, then a `Dial` for each connection to another sandbox."""


@Request
def carry(*, number: int) -> None:
    """Carry the connection of that `Dial`."""


@Request
def connect(*, port: int) -> None:
    """Carry a connection to Dask here. The other end of the channel's messages is a `carry`."""


@Request
def control() -> None:
    """Take `Order`s to the scheduler, and bring its `News`. The scheduler closes with the channel."""


@Request
def work() -> int:
    """Run a worker, as `commands.run` does. Its stdin is a `WorkerSetup`."""


@operation("common.cluster.operations")
def start(*, member: Member, workspace: str) -> Started | None:
    """Start the scheduler. None if Dask is not installed."""


@operation("common.cluster.operations")
def bind(*, name: str, dashboard: str) -> None:
    """Assign the cluster's client to this variable."""


@operation("common.cluster.operations")
def stop() -> None:
    """Close the client and the scheduler."""
