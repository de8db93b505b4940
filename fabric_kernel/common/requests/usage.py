"""How much of its machine is in use."""

from typing import TypedDict

from fabric_kernel.common.requests.declarations import Request


class Gpu(TypedDict):
    name: str
    percent: int | None
    memory_used: int | None
    memory_total: int | None


class Usage(TypedDict):
    """Memory and disk are in bytes. None is for what the system does not tell."""

    cpus: int | None
    cpu_percent: int | None
    """Of all the machine's cores."""
    memory_free: int | None
    """What the sandbox can still get, within its limit."""
    memory_total: int | None
    kernel_memory: int | None
    disk_free: int | None
    """On the disk of the project's folder."""
    disk_total: int | None
    gpus: list[Gpu]


@Request
def measure() -> Usage:
    """Takes a tenth of a second, and needs no idle kernel."""
