"""One notebook's current sandbox: switching, autosave, recovery."""

from fabric_kernel.supervisor.frontend import Frontend
from fabric_kernel.supervisor.supervisor import Supervisor

__all__ = ["Frontend", "Supervisor"]
