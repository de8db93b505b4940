"""The one error that crosses the link."""

from __future__ import annotations

import errno
import sys
from typing import Any


class AgentError(Exception):
    """A failure that is told to the user as it is: the cause, then the fix.

    `kind` picks the host's error class: `sandbox`, `not-found`, `usage`, `transfer`, `snapshot`,
    `timeout`, `crash` or `gone`.
    """

    def __init__(self, message: str, kind: str = "sandbox") -> None:
        super().__init__(message)
        self.kind = kind


def describe_failure(error: BaseException) -> dict[str, Any]:
    if isinstance(error, AgentError):
        return {"error": str(error), "kind": error.kind}
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return {"error": "The sandbox's disk is full. Free some space there, then try again."}
    if sys.__stderr__ and not isinstance(error, OSError):
        import traceback

        traceback.print_exception(error, file=sys.__stderr__)
    return {"error": f"The sandbox failed with {type(error).__name__}: {error}"}
