"""Durations, sizes, counts and switches, to and from the text that people type."""

from __future__ import annotations

import re

from fabric_kernel.errors import UsageError, did_you_mean

SWITCHES = {
    **dict.fromkeys(("true", "yes", "on", "1", "enabled"), True),
    **dict.fromkeys(("false", "no", "off", "0", "disabled", "none"), False),
}

_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})"
_SECONDS = {
    **dict.fromkeys(("d", "day", "days"), 86400.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    "ms": 0.001,
}
_POWERS = {"T": 4, "G": 3, "M": 2, "K": 1, "": 0}


def quoted(text: str) -> str:
    """The user's text for a message: short, on one line and without control characters."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


def parse_duration(text: str) -> float:
    """Seconds, above zero, from `90`, `45s`, `30 min` or `1h30m`."""
    typed = text.strip().lower()
    if re.fullmatch(_NUMBER, typed):
        typed += "s"
    part = rf"{_NUMBER}\s*([a-z]+)\s*"
    parts = re.findall(part, typed) if re.fullmatch(f"(?:{part})+", typed) else []
    if all(unit in _SECONDS for _, unit in parts):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
        if seconds >= _SECONDS["ms"]:
            return seconds
    raise UsageError(f"{quoted(text)} is not a duration above zero. Write it like 90s, 30m or 1h30m.")


def format_duration(seconds: float) -> str:
    for unit in "dhm":
        if seconds % _SECONDS[unit] == 0:
            return f"{seconds / _SECONDS[unit]:.0f}{unit}"
    return f"{format_number(seconds)}s"


def parse_size(text: str, *, binary: bool = False) -> int:
    """Bytes, above zero. `2G` and `2GiB` count in powers of 1024; `2GB` of 1000, unless `binary`."""
    match = re.fullmatch(rf"{_NUMBER}\s*([KMGT]?)(I?B?)", text.strip().upper())
    size = 0
    if match:
        base = 1000 if match[3] == "B" and not binary else 1024
        size = round(float(match[1]) * base ** _POWERS[match[2]])
    if size < 1:
        raise UsageError(f"{quoted(text)} is not a size above zero. Write it like 512M, 2G or 1.5GB.")
    return size


def format_size(size: int) -> str:
    return next(f"{size // 1024**power}{unit}" for unit, power in _POWERS.items() if size % 1024**power == 0)


def parse_number(text: str) -> float:
    if not re.fullmatch(_NUMBER, text.strip()) or float(text) < 0.001:
        raise UsageError(f"{quoted(text)} is not a number above zero. Write it like 2 or 0.5.")
    return float(text)


def format_number(number: float) -> str:
    return f"{number:f}".rstrip("0").rstrip(".")


def parse_count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,17}|[1-9][0-9]{0,2}(?:[,_\s][0-9]{3}){1,5}", text.strip()):
        raise UsageError(f"{quoted(text)} is not a whole number above zero. Write it like 50000.")
    return int(re.sub(r"\D", "", text))


def parse_switch(text: str) -> bool:
    switch = SWITCHES.get(text.strip().lower())
    if switch is None:
        fix = did_you_mean(text, ("true", "false")) or " Write one of those."
        raise UsageError(f"{quoted(text)} is neither true nor false.{fix}")
    return switch
