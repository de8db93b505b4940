"""The host's end of the link: bootstrap, channels, reconnecting."""

from fabric_kernel.link.bootstrap import Destination
from fabric_kernel.link.link import Link

__all__ = ["Destination", "Link"]
