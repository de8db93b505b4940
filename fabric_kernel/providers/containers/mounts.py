"""Gets the host ready for a container's bind mounts."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from fabric_kernel.config.mounts import existing_source, is_within
from fabric_kernel.config.target import Mount
from fabric_kernel.errors import UsageError


def visible_mounts(mounts: Sequence[Mount]) -> tuple[Mount, ...]:
    """Drop each mount that a later one covers: engines sort mounts by depth, and refuse doubles."""
    return tuple(
        mount
        for index, mount in enumerate(mounts)
        if not any(is_within(mount.destination, later.destination) for later in mounts[index + 1 :])
    )


def make_mount_points(mounts: Sequence[Mount]) -> None:
    """Create the mount points that lie inside other mounts. An engine would create them as root."""
    for index, mount in enumerate(mounts):
        source = existing_source(mount)
        outer = [other for other in mounts[:index] if is_within(mount.destination, other.destination)]
        if not outer:
            continue
        folder = Path(outer[-1].source).resolve()
        point = folder / PurePosixPath(mount.destination).relative_to(outer[-1].destination)
        try:
            # A sandbox may have left a symbolic link there that leads out of the folder.
            if point.exists() or not point.resolve().is_relative_to(folder):
                continue
            point.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                point.mkdir(exist_ok=True)
            else:
                point.touch()
        except (OSError, RuntimeError) as error:
            raise UsageError(
                f"Can't mount on {mount.destination}: {error}. Choose another destination."
            ) from error
