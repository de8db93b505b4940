"""What a process takes from its machine, and what gives values their meaning: the time zone and hashes."""

from __future__ import annotations

import os
import time

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.process.aspect import Aspect

# Winter and summer of 1990, 2010 and 2030, which tell time zones apart.
MOMENTS = (632_404_800, 648_043_200, 1_263_556_800, 1_279_195_200, 1_894_708_800, 1_910_347_200)


def _offsets() -> list[int]:
    return [time.localtime(moment).tm_gmtoff for moment in MOMENTS]


def _capture_zone(saving: Saving) -> tuple[list[str], list[int]]:
    """Values of `TZ` that may give this zone elsewhere, and its offsets from UTC in seconds."""
    offsets = _offsets()
    names = [os.environ.get("TZ"), os.path.realpath("/etc/localtime").partition("zoneinfo/")[2]]
    # This form needs no database of zones, which small images lack.
    hours, minutes = divmod(abs(offsets[-1]) // 60, 60)
    names.append(f"<{time.tzname[0]}>{'-' if offsets[-1] > 0 else '+'}{hours}:{minutes:02}")
    return [name for name in names if name], offsets


def _apply_zone(loading: Loading, saved: tuple[list[str], list[int]]) -> None:
    names, offsets = saved
    if _offsets() == offsets:
        return
    own = os.environ.get("TZ")
    for name in [*names, own] if hasattr(time, "tzset") else ():
        if name is None:
            del os.environ["TZ"]
        else:
            os.environ["TZ"] = name
        time.tzset()
        if _offsets() == offsets:
            return
    loading.notice(
        f"the time zone here is {time.tzname[0]}, as this machine doesn't know {names[0]}. "
        "Local times will differ: install its tzdata package, or give each time a zone."
    )


def _text_hash() -> int:
    return hash("the same in each process that has the same seed")


def _apply_hash(loading: Loading, saved: int | None) -> None:
    if saved not in (None, _text_hash()):
        loading.notice(
            "text has other hashes here, so `hash` and the order of sets differ. They stay the same when "
            "both Pythons are 3.11 or newer and have the same PYTHONHASHSEED, which is 0 in a sandbox."
        )


ASPECTS = [
    Aspect("time zone", _capture_zone, _apply_zone),
    Aspect("hashes", lambda saving: _text_hash() if "hashes" in saving.facts.hints else None, _apply_hash),
]
