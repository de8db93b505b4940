"""Requests for input that await an answer. One outlives the page, or the kernel, that it was first put to."""

from __future__ import annotations

from fabric_kernel.kernel.sockets import Request, Sockets
from fabric_kernel.sandbox.messages import Message


class Prompts:
    def __init__(self, sockets: Sockets) -> None:
        self._sockets = sockets
        self._open: dict[str, tuple[Message, Request | None]] = {}
        """By the id of the cell that asks: its prompt, and the cell that shows it."""

    def __bool__(self) -> bool:
        return bool(self._open)

    def put(self, prompt: Message, to: Request | None) -> None:
        self._open[prompt.parent_id] = prompt, to
        if to:
            self._sockets.send(prompt._replace(parent=to.message.header), to.sender)

    def move(self, to: Request) -> None:
        """Show in that cell those that hold up the main shell."""
        for prompt, shown_in in list(self._open.values()):
            if shown_in is not to and not prompt.parent.get("subshell_id"):
                self.put(prompt, to)

    def answered(self, reply: Message) -> None:
        """Not every client says which prompt it answers."""
        named = [cell for cell, (prompt, _) in self._open.items() if prompt.id == reply.parent_id]
        self.withdraw(next(iter(named or self._open), ""))

    def withdraw(self, cell: str) -> None:
        self._open.pop(cell, None)

    def withdraw_all(self) -> None:
        self._open.clear()
