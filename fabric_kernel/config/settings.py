"""Limits and timings: from `.fabric` keys, overridden by `FABRIC_<KEY>` environment variables."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fabric_kernel.config.quantities import parse_count, parse_duration, parse_size, parse_switch
from fabric_kernel.errors import ConfigError, UsageError

_MB = 1000**2
_GB = 1000**3


@dataclass(frozen=True)
class Settings:
    """Durations are seconds, sizes bytes."""

    autosave: bool = True
    autosave_disk: int = 5 * _GB
    autosave_home: int = 200 * _MB
    """The largest remote autosave that is brought home."""
    idle_stop: float | None = 30 * 60.0
    """None never stops an idle sandbox."""
    max_workspace_size: int = 25 * _GB
    max_workspace_files: int = 600_000
    large_file: int = 500 * _MB
    stay: tuple[str, ...] = ()
    """Patterns for what cells write that stays on their machine."""
    allow_home: bool = False
    """Only a confirmed `.fabric` sets this, never the environment."""
    load_timeout: float = 120.0
    """How long one variable may take to load without progress before a handoff fails."""
    link_timeout: float = 15.0
    """The silence after which a link counts as dropped."""
    lease: float = 300.0

    @classmethod
    def from_environment(cls, from_file: Mapping[str, Any] | None = None) -> Settings:
        """The defaults, then the parsed values of a file, then the environment."""
        chosen = dict(from_file or {})
        for key, parse in SETTING_PARSERS.items():
            variable = f"FABRIC_{key.upper()}"
            if key != "allow_home" and (text := os.environ.get(variable, "").strip()):
                try:
                    chosen[key] = parse(text)
                except UsageError as error:
                    raise ConfigError(f"{variable}: {error}") from None
        return cls(**chosen)


def _parse_duration_or_off(text: str) -> float | None:
    return None if text.lower() in ("off", "never", "false", "no", "none", "0") else parse_duration(text)


SETTING_PARSERS: dict[str, Callable[[str], Any]] = {
    "autosave": parse_switch,
    "autosave_disk": parse_size,
    "autosave_home": parse_size,
    "idle_stop": _parse_duration_or_off,
    "max_workspace_size": parse_size,
    "max_workspace_files": parse_count,
    "large_file": parse_size,
    "stay": lambda pattern: (pattern,),
    "allow_home": parse_switch,
    "load_timeout": parse_duration,
    "link_timeout": parse_duration,
    "lease": parse_duration,
}
