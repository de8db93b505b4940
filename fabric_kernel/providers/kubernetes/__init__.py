"""A pod in any cluster, through `kubectl` and so with the user's own login."""

from fabric_kernel.providers.kubernetes.provider import KubernetesProvider

__all__ = ["KubernetesProvider"]
