"""The Python environment of a sandbox: its layers, and packages that follow a notebook."""

from fabric_kernel.packages.host import host_catalog, host_packages
from fabric_kernel.packages.layers import Layers
from fabric_kernel.packages.packages import Packages

__all__ = ["Layers", "Packages", "host_catalog", "host_packages"]
