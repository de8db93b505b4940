"""Brings a login's prompts, banners and links to the user, and keeps the login's time limit."""

from __future__ import annotations

import asyncio
import re

from fabric_kernel.errors import AuthError
from fabric_kernel.providers.ssh.route import LINK_SECONDS, LOGIN_SECONDS, Route
from fabric_kernel.reporter import Reporter, printable

_MOST_SHOWN = 8000
_QUIET_SECONDS = 0.5
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\r")
_LINK = re.compile(r"https?://")

# A banner is shown once in a process, not at each reconnection.
_shown: set[tuple[Route, str]] = set()


class Prompts:
    """For one attempt to log in. Each password or code is asked for once, sent once and forgotten."""

    deadline: asyncio.Timeout
    """Set by the caller. It does not run while the user types."""

    def __init__(self, route: Route, reporter: Reporter) -> None:
        self.needed_typing = False
        self.unanswered = False
        """A prompt or a login link was shown, and the user has not answered it."""
        self.may_ask = True
        self._route, self._reporter = route, reporter
        self._unshown = ""
        self._room = _MOST_SHOWN
        self._timer: asyncio.TimerHandle | None = None
        self._is_over = False

    @property
    def can_ask(self) -> bool:
        return self.may_ask and self._reporter.can_ask

    def allow(self, seconds: float | None) -> None:
        """Let the login take this long from now."""
        if not (self._is_over or self.deadline.expired()):
            self.deadline.reschedule(seconds and asyncio.get_running_loop().time() + seconds)

    def host_said(self, text: str) -> None:
        """Keep a banner or an instruction, and show it as soon as the login waits."""
        text = text[: self._room]
        self._room -= len(text)
        self._unshown += text
        if not (self._timer or self._is_over):
            self._timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._show_while_waiting)

    async def ask(self, prompt: str, *, secret: bool = True) -> str:
        if text := self._take_unshown():
            self._reporter.warn(text)
        self.allow(None)
        self.unanswered = True
        answer = await self._reporter.ask(printable(prompt.replace("\r", ""))[:2000], secret=secret)
        self.unanswered = False
        self.needed_typing |= secret
        self.allow(LOGIN_SECONDS)
        return answer

    def finish(self, *, logged_in: bool) -> None:
        self._is_over = True
        text = self._take_unshown()
        if logged_in:
            self.unanswered = False
            if text and (self._route, text) not in _shown:
                _shown.add((self._route, text))
                self._reporter.notice(text)

    def lapsed(self) -> AuthError:
        return AuthError(
            f"{self._route.address} stopped waiting for your answer. Run a cell to be asked again."
        )

    def _show_while_waiting(self) -> None:
        text = self._take_unshown()
        if _LINK.search(text) and not self.unanswered:
            self.unanswered = True
            self.allow(LINK_SECONDS)
        if text and (self.unanswered or (self._route, text) not in _shown):
            _shown.add((self._route, text))
            self._reporter.warn(text)

    def _take_unshown(self) -> str:
        if self._timer:
            self._timer.cancel()
        text, self._unshown, self._timer = self._unshown, "", None
        text = printable(_ESCAPE_SEQUENCE.sub("", text)).strip()
        return text and f"Logging in to {self._route.address}:\n{text}"
