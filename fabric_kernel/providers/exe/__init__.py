"""exe.dev: VMs that are managed, and reached, over SSH."""

from fabric_kernel.providers.exe.provider import ExeProvider

__all__ = ["ExeProvider"]
