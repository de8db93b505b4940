"""The limits on a workspace's size."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable

from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.config.settings import Settings
from fabric_kernel.errors import TransferError
from fabric_kernel.reporter import format_bytes
from fabric_kernel.workspace.notices import printable

OVER_THE_LIMIT = "it would put the workspace over its limit"
# Past a limit the count goes on this long, so that the message can name the true culprits.
_OVERTIME = 0.3


def gather(found: Iterable[tuple[str, Stamp]], settings: Settings) -> tuple[dict[str, Stamp], bool]:
    """The entries, and whether those are all: a vast folder is not walked to its end."""
    stamps: dict[str, Stamp] = {}
    files, deadline = 0, None
    for path, stamp in found:
        stamps[path] = stamp
        files += not stamp.is_folder
        if files > settings.max_workspace_files:
            deadline = deadline or time.monotonic() + _OVERTIME
            if time.monotonic() > deadline:
                return stamps, False
    return stamps, True


def totals(stamps: dict[str, Stamp]) -> tuple[int, int]:
    sizes = [stamp.size for stamp in stamps.values() if not stamp.is_folder]
    return len(sizes), sum(sizes)


def fit(stamps: dict[str, Stamp], settings: Settings) -> bool:
    return allows(*totals(stamps), settings)


def allows(files: int, size: int, settings: Settings) -> bool:
    return files <= settings.max_workspace_files and size <= settings.max_workspace_size


def check(stamps: dict[str, Stamp], settings: Settings, complete: bool = True) -> None:
    files, size = totals(stamps)
    at_least = "" if complete else "at least "
    if by_size := size > settings.max_workspace_size:
        key = "max_workspace_size"
        amount = f"{format_bytes(size)}, over the limit of {format_bytes(settings.max_workspace_size)}"
    elif files > settings.max_workspace_files:
        key = "max_workspace_files"
        amount = f"{files:,} files, over the limit of {settings.max_workspace_files:,}"
    else:
        return
    raise TransferError(
        f"The workspace holds {at_least}{amount} for sending. {ways_out(stamps, by_size=by_size)}. "
        f"`{key}` in .fabric raises the limit."
    )


def ways_out(stamps: dict[str, Stamp], *, by_size: bool) -> str:
    """Names the entries with the most bytes, or the most files, and how to leave them out."""
    tops: Counter[str] = Counter()
    for path, stamp in stamps.items():
        top, slash, _ = path.partition("/")
        tops[top + slash] += stamp.size if by_size else not stamp.is_folder
    show = format_bytes if by_size else count_files
    largest = ", ".join(
        f"{printable(name)} ({show(weight)})" for name, weight in tops.most_common(5) if weight
    )
    return (
        f"The largest entries: {largest}. List them in .fabricignore to leave them out, "
        "or use `--link PATH:DST` for data that is already on the target"
    )


def count_files(count: int) -> str:
    return f"{count:,} file{'s' * (count != 1)}"


def overflow(stamps: dict[str, Stamp], settings: Settings) -> list[str]:
    """The files to leave out so that the rest fit: the deepest if there are too many, then the largest."""
    if fit(stamps, settings):
        return []
    files = sorted((path for path in stamps if not stamps[path].is_folder), key=lambda p: (p.count("/"), p))
    kept, left = files[: settings.max_workspace_files], files[settings.max_workspace_files :]
    kept.sort(key=lambda path: stamps[path].size)
    size = sum(stamps[path].size for path in kept)
    while size > settings.max_workspace_size:
        left.append(kept.pop())
        size -= stamps[left[-1]].size
    return left
