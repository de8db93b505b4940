"""Any SSH host. Importing this package does not import asyncssh: `Remote` does, on first use."""

from fabric_kernel.providers.ssh.address import Address
from fabric_kernel.providers.ssh.provider import SshProvider
from fabric_kernel.providers.ssh.remote import Remote
from fabric_kernel.providers.ssh.route import Route

__all__ = ["Address", "Remote", "Route", "SshProvider"]
