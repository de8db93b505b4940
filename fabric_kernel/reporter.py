"""How the layers below a frontend (kernel, extension, CLI) speak to the user."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from fabric_kernel.errors import AuthError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_MAX_NAMES = 12
_in_background = ContextVar("in_background", default=False)


class Reporter:
    """Says nothing and can ask nothing. Each frontend overrides what it can show."""

    def notice(self, text: str) -> None:
        """Tell the user something that should stay on the screen. Never goes to stdout."""

    def warn(self, text: str) -> None:
        """A notice that can't wait for the next cell."""
        self.notice(text)

    def progress(self, text: str, done: float | None = None, total: float | None = None) -> None:
        """Say what is going on, in place of the last such line. Cheap: call it as often as you like."""

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """For work that nobody waits for, whose progress would land in some other cell."""
        token = _in_background.set(True)
        try:
            yield
        finally:
            _in_background.reset(token)

    @property
    def is_quiet(self) -> bool:
        """Whether the caller is within `quietly`, so that `progress` should show nothing."""
        return _in_background.get()

    @property
    def can_ask(self) -> bool:
        """Whether somebody is there to answer `ask`."""
        return False

    async def ask(self, prompt: str, *, secret: bool = False) -> str:
        """Ask the user, or raise `AuthError` where nobody can answer."""
        raise AuthError(f"Nobody is there to answer '{prompt.strip()}'. Run this where you can type a reply.")


def printable(text: str) -> str:
    """Text from a sandbox must not steer a terminal."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.0f} {unit}" if unit == "B" or count >= 10 else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def format_duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if not hours:
        return f"{minutes} min"
    return f"{hours} h {minutes} min" if minutes else f"{hours} h"
