"""The one error that crosses the link."""

from __future__ import annotations


class AgentError(Exception):
    """A failure that is told to the user as it is: the cause, then the fix.

    `kind` picks the host's error class: `sandbox`, `not-found`, `usage`, `transfer`, `snapshot`, `timeout`.
    """

    def __init__(self, message: str, kind: str = "sandbox") -> None:
        super().__init__(message)
        self.kind = kind
