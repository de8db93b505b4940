"""The host's end of the conversation with a sandbox's ipykernel."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from fabric_kernel.common.requests import kernel as kernel_requests
from fabric_kernel.common.wire import frames
from fabric_kernel.common.wire.channel import Channel, decode_json
from fabric_kernel.common.wire.frames import ProtocolError
from fabric_kernel.errors import DetachedError, FabricError, KernelDiedError
from fabric_kernel.events import Event, Unsubscribe
from fabric_kernel.link import Link
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox.messages import Listener, Message
from fabric_kernel.sandbox.shown_files import ShownFiles, points_to_a_file
from fabric_kernel.sandbox.tasks import Tasks

_LARGE_PART = 1 << 20
_MAX_HELD_BYTES = 64 << 20


@dataclass
class _Pending:
    done: asyncio.Future[Message]
    on_output: Listener | None
    reply: Message | None = None
    idle: bool = False


class RemoteKernel:
    def __init__(self, link: Link, reporter: Reporter) -> None:
        self.running = False
        self.death: str | None = None
        """How the last kernel process ended, until another is started."""
        self.count = 0
        """The number of the last cell that ran there before this process came."""
        self.busy_on_arrival = False
        self.on_end: Event[[FabricError]] = Event()
        """Emitted when the process dies, the link ends, or another host takes the kernel."""
        self._link, self._reporter = link, reporter
        self._channel: Channel | None = None
        self._watching: asyncio.Task[None] | None = None
        self._pending: dict[str, _Pending] = {}
        self._inherited: list[str] = []
        self._on_message: Event[[Message]] = Event()
        self._held: deque[Message] | None = deque()
        """The messages so far, until somebody first listens."""
        self._tasks = Tasks(reporter)
        self._shown_files: ShownFiles | None = None
        self._held_bytes = 0
        self._marked = asyncio.Event()
        self._failure: FabricError | None = None

    @property
    def is_busy(self) -> bool:
        """Whether a request is unanswered, even one that nobody waits for any more."""
        return bool(self._pending)

    async def start(self, *, fresh: bool = False) -> None:
        """Start the kernel unless it runs, and receive its messages. With `fresh`, replace one that runs."""
        found = await self._link.call(kernel_requests.start, fresh=fresh)
        self.count, self.busy_on_arrival = found["count"], bool(found["cell"])
        self._inherited = [found["cell"]] if found["cell"] else []
        self.running, self.death, self._failure = True, None, None
        if self._channel is None:
            self._channel = self._link.channel(kernel_requests.attach)
            self._channel.listen(self._receive)
            self._watching = self._tasks.start(self._watch(self._channel), "Watching the kernel")

    def hold_output_for(self, bring_files_home: Callable[[], Awaitable[None]]) -> None:
        """From now on, output that points to a file waits for this."""
        self._shown_files = self._shown_files or ShownFiles(bring_files_home, self._tasks)

    def listen(self, listener: Listener) -> Unsubscribe:
        """Get every message that no `request` claims, first those that came before anyone listened."""
        held, self._held = self._held, None
        for message in held or ():
            listener(message)
        return self._on_message.subscribe(listener)

    def send(self, message: Message) -> None:
        if self._failure or self._channel is None:
            raise self._failure or KernelDiedError("The sandbox's kernel is not running.")
        self._channel.send_nowait(message.pack())

    def request(self, message: Message, on_output: Listener | None = None) -> asyncio.Future[Message]:
        """Send a request now. The future gives its reply, once all its output has been passed on.

        The output goes to `on_output`, else to the listener. The future fails if the kernel ends first.
        """
        self.send(message)
        pending = self._pending[message.id] = _Pending(asyncio.get_running_loop().create_future(), on_output)
        return pending.done

    def interrupt(self) -> None:
        """Takes effect as soon as the link is up, and then spares the cells that were sent after it."""
        self._link.retry_now()
        self._link.channel(kernel_requests.interrupt, cells=[*self._inherited, *self._pending])

    async def catch_up(self) -> None:
        """Wait for the output that the sandbox has held so far."""
        self._marked.clear()
        await self._link.call(kernel_requests.mark)
        await self._marked.wait()

    async def close(self) -> None:
        """Stop receiving. The sandbox keeps later output for the next host."""
        if self._channel and self._watching:
            self._channel.finish()
            if self._link.trouble is None:
                await asyncio.wait([self._watching], timeout=2)
            self._watching.cancel()
        self.fail(DetachedError("This process has left the sandbox."))

    async def _watch(self, channel: Channel) -> None:
        try:
            await channel.result()
        except FabricError as error:
            self.fail(error)
        else:
            self.fail(DetachedError("Another process has detached the sandbox, or attached to it."))

    def declare_dead(self, how: str) -> None:
        """Treat the process as ended, so that it is replaced. `how` completes "The kernel ..."."""
        self.death = how
        self.fail(KernelDiedError(f"The kernel {how}."))

    def fail(self, error: FabricError) -> None:
        """End every unanswered request with `error`."""
        if self._shown_files:
            self._shown_files.release()
        self.running, self._failure = False, error
        self._marked.set()
        pending, self._pending = self._pending, {}
        self.on_end.emit(error)
        for request in pending.values():
            if not request.done.done():
                request.done.set_exception(error)

    def _receive(self, data: bytes) -> None:
        parts = frames.unpack(data, view_over=_LARGE_PART)
        if len(parts) == 2 and parts[0] == b"event":
            if self._shown_files:
                self._shown_files.release()
            self._on_event(decode_json(bytes(parts[1])))
            return
        message = Message.from_parts(parts)
        if self._shown_files:
            self._shown_files.deliver(
                lambda: self._take(message), len(data), after_files=points_to_a_file(message)
            )
        else:
            self._take(message)

    def _take(self, message: Message) -> None:
        pending = self._pending.get(message.parent_id)
        if pending is None:
            if message.socket == "shell" and message.parent_id in self._inherited:
                self._inherited, self.busy_on_arrival = [], False
            self._pass_on(message)
        elif message.socket in ("shell", "control"):
            pending.reply = message
        elif message.kind == "status":
            pending.idle = b"idle" in message.content
        else:
            (pending.on_output or self._pass_on)(message)
        if pending and pending.reply and pending.idle:
            del self._pending[message.parent_id]
            if not pending.done.done():
                pending.done.set_result(pending.reply)

    def _pass_on(self, message: Message) -> None:
        if self._held is None:
            self._on_message.emit(message)
        elif self._held_bytes < _MAX_HELD_BYTES:
            self._held.append(message)
            self._held_bytes += 1000 + len(message.content) + sum(map(len, message.buffers))

    def _on_event(self, event: Any) -> None:
        if not isinstance(event, dict):
            raise ProtocolError("an event that is not an object")
        if "notice" in event:
            self._reporter.notice(str(event["notice"])[:1000])
        elif "mark" in event:
            self._marked.set()
        elif "died" in event and self.running:
            self.declare_dead(str(event["died"])[:200])
