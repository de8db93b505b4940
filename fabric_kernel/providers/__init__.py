"""The provider contract, the registry, and one module per provider. Plugins import from here."""

from fabric_kernel.providers.contract import Host, Listing, Machine, Process, Provider, Request
from fabric_kernel.providers.processes import LocalProcess, StreamProcess, run_to_end
from fabric_kernel.providers.retry import with_retries

__all__ = [
    "Host",
    "Listing",
    "LocalProcess",
    "Machine",
    "Process",
    "Provider",
    "Request",
    "StreamProcess",
    "run_to_end",
    "with_retries",
]
