"""A `Process` for the link on a service that offers only a terminal, or only one-shot commands."""

from fabric_kernel.providers.transports.one_shot import spawn_by_commands
from fabric_kernel.providers.transports.terminal import Terminal, spawn_in_terminal

__all__ = ["Terminal", "spawn_by_commands", "spawn_in_terminal"]
