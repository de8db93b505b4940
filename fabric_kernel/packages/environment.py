"""The sandbox that packages are installed in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fabric_kernel.common.requests import packages as packages_requests
from fabric_kernel.link import Link
from fabric_kernel.packages.platforms import Platform
from fabric_kernel.reporter import Reporter

if TYPE_CHECKING:
    from fabric_kernel.packages.installation import Installation


class Environment(NamedTuple):
    link: Link
    platform: Platform
    workspace: Path
    """On the host."""
    local: bool
    online: bool
    """False where the sandbox has neither a network nor a folder of wheels."""
    gpu: bool
    xz: bool
    reporter: Reporter
    outages: dict[str, tuple[float, str]]
    """By the name of a source of packages: when it last could not be reached, and why."""

    @contextlib.contextmanager
    def installation(self, base_for: str | None = None) -> Iterator[Installation]:
        """Into the writable layer, or into a base for the interpreter of `cells` or of the `agent`."""
        from fabric_kernel.common.packages.blocks import DEFLATE, PLAIN, XZ, has_xz
        from fabric_kernel.packages.installation import Installation

        codings = (PLAIN, PLAIN) if self.local else (DEFLATE, XZ if self.xz and has_xz() else DEFLATE)
        with self.link.channel(packages_requests.install, base_for=base_for) as channel:
            yield Installation(channel, self.reporter, codings=codings, workspace=str(self.workspace))
