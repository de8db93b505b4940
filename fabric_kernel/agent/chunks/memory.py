"""How much more memory this sandbox can use."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path

# Per version of cgroups: the mount, the files with the limit and the use, and the prefix of totals.
_VERSION_2 = ("", "memory.max", "memory.current", "")
_VERSION_1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_NO_LIMIT = 1 << 60


def available_memory(root: Path = Path("/")) -> int | None:
    """The least that the machine and its control groups leave, or None where that can't be told."""
    amounts = []
    with contextlib.suppress(OSError, KeyError, ValueError):
        amounts.append(_counters(root / "proc/meminfo")["MemAvailable:"] * 1024)
    with contextlib.suppress(OSError, ValueError):
        amounts += _left_by_groups(root)
    return min(amounts, default=None)


def memory_of(pid: int | None) -> int:
    """The bytes of memory that a process holds, apart from mapped files. 0 where that can't be told."""
    try:
        with open(f"/proc/{pid}/statm", "rb") as file:
            _, resident, shared = map(int, file.read().split()[:3])
    except OSError:
        return 0
    return (resident - shared) * mmap.PAGESIZE


def _left_by_groups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _VERSION_1 if controllers else _VERSION_2
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                counters = _counters(folder / "memory.stat")
                # Cached files count as used, but give way when memory is needed.
                cached = sum(counters.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                if limit < _NO_LIMIT:
                    yield max(0, limit - used + cached)


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines()) if words[1:]}
