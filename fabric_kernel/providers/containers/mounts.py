"""Gets the host ready for a container's bind mounts, and sees that they were made."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from fabric_kernel.config.mounts import existing_source, is_within
from fabric_kernel.config.target import Mount
from fabric_kernel.config.values import WORKSPACE
from fabric_kernel.errors import ProviderError, UsageError

# From Docker Desktop's VirtioFS, and from Apple's engine before it could mount a file.
_FILE_REFUSED = re.compile("is outside of rootfs|directory sharing device configuration is invalid")
_ENGINE_FIX = "Upgrade the engine, or in Docker Desktop's settings choose gRPC FUSE for file sharing."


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


@contextlib.contextmanager
def explain_file_mounts(mounts: Sequence[Mount]) -> Iterator[None]:
    """There is no second try without them: they keep the host's keys and settings from the sandbox."""
    try:
        yield
    except ProviderError as error:
        files = [each.destination for each in mounts if Path(each.source).is_file()]
        if not (files and _FILE_REFUSED.search(str(error))):
            raise
        raise ProviderError(
            f"{error} It may be unable to mount one file: {', '.join(files)}. {_ENGINE_FIX}"
        ) from None


def check_guards(mounts: Sequence[Mount], mountinfo: str) -> None:
    """Engines on macOS can leave out a mount within another without a word, and so lay files open."""
    rows = [line.split(" ") for line in mountinfo.split("\n") if line]
    made = {re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), row[4]) for row in rows}
    guards = [
        each.destination for each in mounts if each.read_only and is_within(each.destination, WORKSPACE)
    ]
    if lacking := [path for path in guards if path not in made]:
        raise ProviderError(
            f"The engine did not mount {', '.join(lacking)}, so cells could change it. {_ENGINE_FIX}"
        )
