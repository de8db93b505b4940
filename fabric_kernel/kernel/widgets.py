"""Keeps the page's widgets and Python's in agreement, though either side comes and goes."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from fabric_kernel.common.wire.jupyter import ANNOUNCE_WIDGETS
from fabric_kernel.errors import FabricError
from fabric_kernel.kernel.console import Console
from fabric_kernel.kernel.replies import empty_reply
from fabric_kernel.kernel.sockets import Request
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message, new_header
from fabric_kernel.supervisor.supervisor import Supervisor

_CONTROL = "jupyter.widget.control"
# A cell that holds the interpreter's lock must not hold up an attach.
_ANNOUNCE_SECONDS = 2.0


class Widgets:
    def __init__(self, console: Console, supervisor: Supervisor) -> None:
        self._console, self._comms, self._supervisor = console, console.comms, supervisor
        self._controls: set[str] = set()
        """The comms through which a page asks the host for all states."""
        self._changes: dict[tuple[str, str], Message] = {}
        """What the user set while there was no kernel: the last of each widget and set of traits."""
        supervisor.on_new_kernel.subscribe(self._meet)

    def restore_page(self, request: Request, *, is_busy: bool) -> bool:
        """Give a new page its widgets, unless the sandbox can at once. Returns whether it did."""
        message = request.message
        if not (message.kind == "comm_open" or (self._controls and message.kind.startswith("comm_"))):
            return False
        content = message.read()
        comm = str(content.get("comm_id"))
        if content.get("target_name") == _CONTROL and self._stands_in(is_busy=is_busy):
            self._controls.add(comm)
        if comm not in self._controls:
            return False
        if message.kind == "comm_close":
            self._controls.remove(comm)
        self._answer(request, comm, self._comms.all_states() if message.kind == "comm_msg" else None)
        return True

    def stand_in(self, request: Request) -> None:
        """The whole exchange for a comm's message, or a `comm_info_request`, that no sandbox can take."""
        message, content = request.message, request.message.read()
        comm, state = str(content.get("comm_id")), None
        match message.kind, content:
            case "comm_info_request", _:
                found = {
                    each: {"target_name": target}
                    for each, target in self._comms.targets.items()
                    if content.get("target_name") in (None, target)
                }
                self._console.answer(request, empty_reply(message) | {"comms": found})
                return
            case "comm_msg", {"data": {"method": "request_state"}}:
                state = self._comms.state_of(comm)
            case "comm_msg", {"data": {"method": "update", "state": dict() as changed} as data}:
                self._comms.follow(message)
                key = comm, repr((sorted(changed), data.get("buffer_paths")))
                self._changes.pop(key, None)
                self._changes[key] = message
        self._answer(request, comm, state)

    def _stands_in(self, *, is_busy: bool) -> bool:
        sandbox = self._supervisor.sandbox
        if not sandbox or not sandbox.has_kernel or sandbox.trouble:
            return True
        return (is_busy or sandbox.has_inherited_cell) and self._comms.has_every_state

    def _answer(self, request: Request, comm: str, answer: tuple[dict[str, Any], list[bytes]] | None) -> None:
        self._console.status("busy", request)
        if answer:
            content = {"comm_id": comm, "data": answer[0]}
            self._console.publish("comm_msg", content, request.message.header, answer[1])
        self._console.status("idle", request)

    async def _meet(self, sandbox: LiveSandbox) -> None:
        """A kernel process is new to this notebook, and has its variables by now."""
        with contextlib.suppress(FabricError):  # The kernel after it is met too.
            await self._close_lost(sandbox)
            if sandbox.inherited_count:  # Its widgets may have been made for another page.
                announced = sandbox.ask(Message.new("control", ANNOUNCE_WIDGETS, {}))
                announced.add_done_callback(lambda future: future.cancelled() or future.exception())
                await asyncio.wait([announced], timeout=_ANNOUNCE_SECONDS)
            self._send_changes(sandbox)

    async def _close_lost(self, sandbox: LiveSandbox) -> None:
        if not self._comms.targets or sandbox.has_inherited_cell:
            return
        alive = (await sandbox.ask(Message.new("shell", "comm_info_request", {}))).read().get("comms")
        self._comms.forget(lost := self._comms.targets.keys() - (alive if isinstance(alive, dict) else ()))
        for comm in lost:
            self._console.publish_in_cell("comm_close", {"comm_id": comm, "data": {}})

    def _send_changes(self, sandbox: LiveSandbox) -> None:
        changes, self._changes = self._changes, {}
        for (comm, _), message in changes.items():
            if comm in self._comms.targets:
                sandbox.send(message._replace(header=new_header("comm_msg")))
                # The page has been told the earlier state meanwhile, and heeds no echo of this message.
                asked = {"comm_id": comm, "data": {"method": "request_state"}}
                sandbox.send(Message.new("shell", "comm_msg", asked))
