"""Which files this process has mapped into memory, and where."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

# macOS's `proc_regionwithpathinfo`: the inheritance, offset, address, size and path.
_DARWIN_REGION = struct.Struct("=8xI4xQ56xQQ152x1024s")
_REGION_WITH_PATH, _INHERIT_SHARE = 8, 0


class Region(NamedTuple):
    start: int
    end: int
    path: str
    offset: int
    is_shared: bool


def mapped_paths() -> set[str]:
    """Windows gives none."""
    return {region.path for region in _regions(0)}


def shared_file(memory: mmap.mmap, address: int) -> tuple[str, int] | None:
    """The path and offset of the file that this map shows, unless it has none or writes to a private copy."""
    if sys.platform == "win32":
        path, said = _windows_path(address), re.search(r"access=(\w+).*offset=(\d+)", repr(memory))
        return (path, int(said[2])) if said and said[1] != "ACCESS_COPY" and os.path.isfile(path) else None
    region = next((each for each in _regions(address) if address < each.end), None)
    if region and region.start <= address and region.is_shared and os.path.isfile(region.path):
        return region.path, region.offset + address - region.start
    return None


def _regions(first: int) -> Iterator[Region]:
    """In order. Those that end before the address `first` may be left out."""
    if sys.platform == "darwin":
        import ctypes

        ask, answer = ctypes.CDLL(None).proc_pidinfo, ctypes.create_string_buffer(_DARWIN_REGION.size)
        while ask(os.getpid(), _REGION_WITH_PATH, ctypes.c_uint64(first), answer, len(answer)) == len(answer):
            inheritance, offset, start, size, name = _DARWIN_REGION.unpack(answer.raw)
            first = max(start + size, first + 1)
            path = os.fsdecode(name.partition(b"\0")[0])
            yield Region(start, start + size, path, offset, inheritance == _INHERIT_SHARE)
        return
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps", errors="surrogateescape") as lines:
        for line in lines:
            span, access, place, _, _, *named = line.rstrip("\n").split(None, 5)
            low, high = (int(bound, 16) for bound in span.split("-"))
            yield Region(low, high, "".join(named), int(place, 16), access[3] == "s")


if sys.platform == "win32":

    def _windows_path(address: int) -> str:
        """Windows names the file by its device, which has to be found among the drives."""
        import ctypes

        kernel32, text = ctypes.WinDLL("kernel32"), ctypes.create_unicode_buffer(1 << 15)
        if kernel32.K32GetMappedFileNameW(ctypes.c_void_p(-1), ctypes.c_void_p(address), text, len(text)):
            name = text.value
            for letter in "CDEFGHIJKLMNOPQRSTUVWXYZ":
                if kernel32.QueryDosDeviceW(f"{letter}:", text, len(text)) and name.startswith(
                    f"{text.value}\\"
                ):
                    return f"{letter}:{name.removeprefix(text.value)}"
            return name.replace("\\Device\\Mup\\", "\\\\", 1)  # A network share.
        return ""
