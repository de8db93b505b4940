"""A Firecracker microVM on this computer."""

from fabric_kernel.providers.firecracker.provider import FirecrackerProvider

__all__ = ["FirecrackerProvider"]
