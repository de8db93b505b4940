"""What every local sandbox's mounts have in common, whichever engine makes them."""

from __future__ import annotations

from pathlib import Path, PurePosixPath

from fabric_kernel.config.target import Mount
from fabric_kernel.errors import UsageError

OWN_FOLDER = "/fabric"
"""Where an isolated local sandbox finds Fabric's code, its `layer` and its `private` folder."""


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies in it. Both are paths in a sandbox."""
    return PurePosixPath(path).is_relative_to(folder)


def existing_source(mount: Mount) -> Path:
    if not (source := Path(mount.source)).exists():
        raise UsageError(f"Can't mount {source}: it does not exist. Make it, or leave the mount out.")
    return source
