"""Containers on this computer. `docker`, `podman` and Apple's `container` are dialects of these bases."""

from fabric_kernel.providers.containers.base import ContainerProvider
from fabric_kernel.providers.containers.docker_like import DockerLikeProvider

__all__ = ["ContainerProvider", "DockerLikeProvider"]
