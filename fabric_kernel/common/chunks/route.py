"""What one end of a link needs for every transfer over it."""

from __future__ import annotations

import os

from fabric_kernel.common.chunks import zstd
from fabric_kernel.common.chunks.holdings import Holdings

_FORMAT = 1


class Route:
    def __init__(self, *, local: bool, has_zstd: bool = True, folder: str | None = None) -> None:
        """`has_zstd` is about the other end. What this end holds is remembered in `folder`, if any."""
        self.local = local
        """Both ends are on one computer, where data is best sent as it is."""
        self.compressor = zstd.find() if has_zstd and not local else None
        self.proven_rate = 0.0
        """The link has carried at least this many bytes a second since the last transfer began."""
        self.in_files = Holdings(folder and os.path.join(folder, f"pieces-of-files-{_FORMAT}.jsonl"))
        self.in_chunks = Holdings(folder and os.path.join(folder, f"pieces-of-chunks-{_FORMAT}.jsonl"))
        self.partials = folder and os.path.join(folder, "partial")
        """The folder that keeps what has arrived of a large file, should the transfer be interrupted."""
