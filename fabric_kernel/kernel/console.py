"""All that the kernel says to its frontends: its own words, and what the sandbox's kernel sends."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fabric_kernel.commands.progress import ProgressLine
from fabric_kernel.common.wire.jupyter import FLOODING
from fabric_kernel.events import Event
from fabric_kernel.kernel.comms import Comms
from fabric_kernel.kernel.prompts import Prompts
from fabric_kernel.kernel.replies import empty_reply
from fabric_kernel.kernel.sockets import Request, Sockets
from fabric_kernel.reporter import printable
from fabric_kernel.sandbox.messages import Message, encode, now
from fabric_kernel.supervisor.frontend import Frontend

_MAX_BACKLOG = 64 << 20
_REMEMBERED_CELLS = 10_000
# An answer may still be on its way when the next cell begins.
_ASK_AGAIN_AFTER = 0.5


class Console(Frontend):
    def __init__(self, sockets: Sockets) -> None:
        self.code_is_running = False
        self.comms = Comms()
        self.ports = sockets.ports
        self.on_kernel_changed: Event[[]] = Event()
        self.on_debug_event: Callable[[Message], Message | None] = lambda message: message
        self._sockets = sockets
        self._running: Request | None = None
        self._cell: Request | None = None
        self._last_cell: dict[str, Any] = {}
        self._known_parents: dict[str, str | None] = {}
        """The id of each request that output may answer, and the subshell that the page sent it to."""
        self._beside: dict[str, Request] = {}
        self._allow_stdin = False
        self._forwarded: dict[str, Request] = {}
        self._awaiting_idle: dict[str, Request] = {}
        self._held_notices: deque[str] = deque(maxlen=50)
        self._answer: asyncio.Future[str] | None = None
        self._prompts = Prompts(sockets)
        self._prompt_cell: Request | None = None
        """The cell that shows prompts which have no cell of their own here."""
        self._followers: list[Request] = []
        """Cells that show the running cell's output, for a page that has lost that one."""
        self._progress = ProgressLine(self.publish_in_cell)
        self._dropping = False

    def publish(self, kind: str, content: Any, parent: dict[str, Any], buffers: Sequence[bytes] = ()) -> None:
        self._send_output(Message.new("iopub", kind, content, parent)._replace(buffers=tuple(buffers)))

    def status(self, state: str, request: Request) -> None:
        self.publish("status", {"execution_state": state}, request.message.header)

    def reply(self, request: Request, content: dict[str, Any], metadata: bytes = b"{}") -> None:
        kind = request.message.kind.removesuffix("_request") + "_reply"
        reply = Message.new(request.message.socket, kind, content, request.message.header)
        self._sockets.send(reply._replace(metadata=metadata), request.sender)

    def answer(self, request: Request, content: dict[str, Any] | None) -> None:
        """The whole exchange for a request that the host answers. None is for one that takes no reply."""
        self.status("busy", request)
        if content is not None:
            self.reply(request, content)
        self.status("idle", request)

    def fail(self, request: Request, name: str, text: str) -> dict[str, Any]:
        """Show an error of Fabric's own in a cell, and return the content of that cell's reply."""
        text = printable(text)
        error = {"ename": name, "evalue": text, "traceback": [f"\x1b[31m{name}\x1b[0m: {text}"]}
        self.publish("error", error, request.message.header)
        return {"status": "error", "user_expressions": {}, "payload": [], **error}

    def abort(self, request: Request) -> None:
        """The whole exchange for a cell that was queued behind one that failed."""
        self.status("busy", request)
        self.reply(request, {"status": "aborted"}, encode({"started": now(), "status": "aborted"}))
        self.status("idle", request)

    @contextlib.contextmanager
    def beside(self, request: Request, number: int | None) -> Iterator[None]:
        """Surrounds a cell that runs beside the notebook's own, so that it gets its output and prompts.

        The output is kept under `number`, if there is one.
        """
        cell, content, kept = request.message.id, request.message.read(), None
        self.expect(request.message)
        self._beside[cell] = request
        if number and content.get("store_history", True) and not content.get("silent"):
            kept = self.outputs.begin(cell, number, str(content.get("code", "")), is_main=False)
        try:
            yield
        finally:
            del self._beside[cell]
            self._prompts.withdraw(cell)
            if kept:
                kept.ended.set()

    @contextlib.contextmanager
    def prompting_in(self, follower: Request) -> Iterator[None]:
        """The page that sent the running cell gets its prompts as before. A new page gets them here."""
        is_new_page = self._running and self._running.client != follower.client
        if not (is_new_page and follower.message.read().get("allow_stdin")):
            yield
            return
        self._followers.append(follower)
        try:
            self._prompts.move(follower)
            yield
        finally:
            self._followers.remove(follower)

    def begin_cell(self, request: Request, *, allow_stdin: bool, visible: bool) -> None:
        """Notices, progress and questions go to this cell, unless it is one that the user never sees."""
        self.expect(request.message)
        self._running = request
        if visible:
            self._cell, self._last_cell, self._allow_stdin = request, request.message.header, allow_stdin
            while self._held_notices:
                self.notice(self._held_notices.popleft())
            if allow_stdin:
                self._prompt_cell = request
                if self._prompts:
                    asyncio.get_running_loop().call_later(_ASK_AGAIN_AFTER, self._ask_again, request)

    def end_cell(self) -> None:
        self.end_progress()
        if self._running:
            self._prompts.withdraw(self._running.message.id)
        self._cell = self._running = None

    def expect(self, request: Message) -> None:
        """Output with this parent has a cell of this kernel to go to."""
        self._known_parents[request.id] = request.header.get("subshell_id")
        if len(self._known_parents) > 2 * _REMEMBERED_CELLS:
            self._known_parents = dict(list(self._known_parents.items())[-_REMEMBERED_CELLS:])

    def await_reply(self, request: Request) -> None:
        """The sandbox answers this request itself. If it never does, the host will."""
        self.expect(request.message)
        self._forwarded[request.message.id] = request

    def await_idle(self, request: Request) -> None:
        """As `await_reply`, for a comm's message. Until its end, that widget sends no other."""
        self.expect(request.message)
        self.comms.follow(request.message)
        self._awaiting_idle[request.message.id] = request

    def take_input(self, message: Message) -> bool:
        """Returns False if it is not Fabric that asked."""
        self._prompts.answered(message)
        if self._answer is None or self._answer.done():
            return False
        self._answer.set_result(str(message.read().get("value", "")))
        return True

    def log_held_notices(self) -> None:
        with contextlib.suppress(OSError):
            for text in self._held_notices:
                print(f"Fabric: {text}", file=sys.stderr, flush=True)

    def notice(self, text: str) -> None:
        if self._cell:
            self.write("stderr", f"Fabric: {printable(text)}\n")
        elif text not in self._held_notices:
            self._held_notices.append(text)

    def warn(self, text: str) -> None:
        if self._cell is None:
            self.write("stderr", f"Fabric: {printable(text)}\n")
        self.notice(text)

    def progress(self, text: str, done: float | None = None, total: float | None = None) -> None:
        if self._cell and not self.is_quiet and not self.code_is_running:
            self._progress.update(text, done, total)

    def end_progress(self) -> None:
        self._progress.end()

    @property
    def can_ask(self) -> bool:
        return self._cell is not None and self._allow_stdin and not self.is_quiet

    async def ask(self, prompt: str, *, secret: bool = False) -> str:
        if self._cell is None or not self.can_ask:
            return await super().ask(prompt, secret=secret)
        self._answer = asyncio.get_running_loop().create_future()
        content = {"prompt": prompt, "password": secret}
        self._put_prompt(Message.new("stdin", "input_request", content, self._last_cell))
        return await self._answer

    def write(self, stream: str, text: str) -> None:
        self._relay_output(Message.new("iopub", "stream", {"name": stream, "text": text}, self._last_cell))

    def show(self, bundle: dict[str, Any]) -> None:
        self.publish_in_cell("display_data", {"data": bundle, "metadata": {}, "transient": {}})

    def show_live(self, bundle: dict[str, Any]) -> Callable[[dict[str, Any]], None]:
        cell, rest = self._last_cell, {"metadata": {}, "transient": {"display_id": os.urandom(8).hex()}}
        self.publish("display_data", {"data": bundle, **rest}, cell)
        return lambda newer: self.publish("update_display_data", {"data": newer, **rest}, cell)

    async def replay(self, kind: str, content: dict[str, Any]) -> None:
        self.publish_in_cell(kind, content)
        await self.until_read()

    async def until_read(self) -> None:
        """Waits while the page is far behind."""
        await asyncio.sleep(0)
        while self._sockets.backlog > _MAX_BACKLOG // 2:
            await asyncio.sleep(0.02)

    def relay(self, message: Message) -> None:
        if subshell := self._known_parents.get(message.parent_id):
            message.parent["subshell_id"] = subshell  # The sandbox's kernel knows it by another id.
        if message.socket == "iopub":
            if message.kind == "status" and b"idle" in message.content:
                self._awaiting_idle.pop(message.parent_id, None)
            shown = self.on_debug_event(message) if message.kind == "debug_event" else message
            if shown:
                self._relay_output(self.comms.follow(shown))
        elif message.socket == "stdin":
            self._put_prompt(message)
        elif message.kind == "execute_reply":  # To a cell that an earlier owner sent.
            self._prompts.withdraw(message.parent_id)
        elif (request := self._forwarded.get(message.parent_id)) and request.message.socket == message.socket:
            del self._forwarded[message.parent_id]
            self._sockets.send(message, request.sender)

    def kernel_changed(self) -> None:
        self.on_kernel_changed.emit()
        self._prompts.withdraw_all()
        forwarded, self._forwarded = self._forwarded, {}
        for request in forwarded.values():
            self.reply(request, empty_reply(request.message))
            self.status("idle", request)
        while self._awaiting_idle:
            self.status("idle", self._awaiting_idle.popitem()[1])

    def forget_finished_cells(self) -> None:
        """In a sandbox that this kernel comes back to, one may still run. The page has ended it."""
        running = {*self._beside, *([self._running.message.id] if self._running else [])}
        self._known_parents = {cell: self._known_parents.get(cell) for cell in running}

    def _put_prompt(self, prompt: Message) -> None:
        own = self._running if self._running and self._running.message.id == prompt.parent_id else None
        follower = self._followers[-1] if self._followers else None
        self._prompts.put(prompt, self._beside.get(prompt.parent_id) or follower or own or self._prompt_cell)

    def _ask_again(self, cell: Request) -> None:
        """A cell waits behind an earlier one's prompt, which the page may have dropped or never shown."""
        if cell is self._running:
            self._prompts.move(cell)

    def _send_output(self, message: Message) -> None:
        self.outputs.add(message.parent_id, message.kind, message.content)
        self._sockets.send(message)

    def publish_in_cell(self, kind: str, content: Any) -> None:
        self.publish(kind, content, self._last_cell)

    def _relay_output(self, message: Message) -> None:
        kind = message.kind
        if message.parent and message.parent_id not in self._known_parents:
            # From before this kernel attached, or from loading a snapshot: no cell here waits for it.
            if kind in ("status", "execute_input"):
                return
            if kind == "comm_msg" and b'"msg_id"' in bytes(message.content[:300]):
                # An `Output` widget takes the output of the request that it names.
                ids = (encode(parent.get("msg_id", "")) for parent in (message.parent, self._last_cell))
                message = message._replace(content=bytes(message.content).replace(next(ids), next(ids)))
            message = message._replace(parent=self._last_cell)
        if kind in FLOODING and self._sockets.backlog > _MAX_BACKLOG:
            if not self._dropping:
                text = "\nFabric: Some output was left out here, because it came faster than it was read.\n"
                notice = Message.new("iopub", "stream", {"name": "stderr", "text": text}, message.parent)
                self._sockets.send(notice)
            self._dropping = True
            self.outputs.add(message.parent_id, kind, message.content)
        else:
            self._dropping = self._dropping and kind not in FLOODING
            self._send_output(message)
