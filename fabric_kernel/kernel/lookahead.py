"""Reads the cells that are waiting, to see whether a `%fabric undo` among them needs the present state."""

from __future__ import annotations

import re
from collections.abc import Iterable

from fabric_kernel.commands.cells import Code, Line, split_cell
from fabric_kernel.errors import UsageError
from fabric_kernel.sandbox.messages import Message

_UNDO = re.compile(r"(?:--json\s+)?undo\b(?:.*--to[=\s]+([0-9]{1,9}))?", re.IGNORECASE)


def undo_comes_back(requests: Iterable[Message], present_cell: int) -> bool:
    """`requests` begin with the one that is about to run. In doubt it says yes, which costs one save."""
    cells_ahead, may_have_moved_on = 0, False
    for content in (request.read() for request in requests if request.kind == "execute_request"):
        try:
            pieces = split_cell(str(content.get("code", "")))
        except UsageError:
            return False  # The run ends there.
        is_counted = not content.get("store_history", True) or bool(content.get("silent"))
        for piece in pieces:
            if not (undo := isinstance(piece, Line) and _UNDO.match(piece.text)):
                may_have_moved_on = True
                if isinstance(piece, Code) and piece.source.strip() and not is_counted:
                    cells_ahead, is_counted = cells_ahead + 1, True
            elif undo[1] is None:
                if cells_ahead <= 1:
                    return may_have_moved_on
                cells_ahead -= 1
            elif int(undo[1]) <= present_cell:
                return int(undo[1]) == present_cell
            else:
                cells_ahead = 1  # At least.
    return False
