"""Reads the messages to and from one kernel process, to tell autosave when its state may have changed."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fabric_kernel.agent.chunks.autosaves import Autosaves

_CHANGING = (b'"comm_open"', b'"comm_msg"', b'"comm_close"')
_AUTOSAVES_OWN = b".autosave_operations:"


class Traffic:
    def __init__(self, autosaves: Autosaves, pid: int) -> None:
        self._autosaves, self._pid = autosaves, pid
        self._last_cell: bytes | None = None
        """The quoted id of the last cell that was sent, until the kernel is idle after it."""
        autosaves.pid = pid

    def sent(self, parts: list[bytes]) -> None:
        if parts[0] != b"shell":
            return
        header = parts[1]
        if b'"execute_request"' in header and json.loads(header).get("subshell_id"):
            self._autosaves.on_request(may_change=True)
        elif b'"execute_request"' in header:
            self._last_cell = json.dumps(json.loads(header).get("msg_id")).encode()
            wishes = json.loads(parts[3]).get("fabric", {})
            self._autosaves.on_cell_start(wishes.get("step"), is_saved_next=bool(wishes.get("saved_next")))
        elif _AUTOSAVES_OWN not in bytes(parts[4][:200]):
            self._autosaves.on_request(may_change=any(kind in header for kind in _CHANGING))

    def received(self, parts: list[bytes]) -> None:
        """Takes from a cell's status the metadata that is meant for autosave."""
        # The kernel publishes no `busy` for a cell, so a cell's status is its `idle`.
        if self._last_cell and b'"status"' in parts[1] and self._last_cell in parts[2]:
            self._last_cell = None
            self._autosaves.on_cell_end(json.loads(bytes(parts[3])).get("bindings"))
            parts[3] = b"{}"

    def ended(self) -> None:
        if self._autosaves.pid == self._pid:
            self._autosaves.on_kernel_end()
