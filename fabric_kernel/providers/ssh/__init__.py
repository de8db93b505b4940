"""Any SSH host. asyncssh is imported only when the system's `ssh` can't serve."""

from fabric_kernel.providers.ssh.address import Address
from fabric_kernel.providers.ssh.provider import SshProvider
from fabric_kernel.providers.ssh.remote import Remote
from fabric_kernel.providers.ssh.route import Route

__all__ = ["Address", "Remote", "Route", "SshProvider"]
