"""The `kernel` service: runs ipykernel, and relays its messages to whichever host is attached."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

from fabric_kernel.agent.atomic import replace_text
from fabric_kernel.agent.kernel.operations import CANCEL_SIGNAL, REQUEST, cancel_path, interrupted_path
from fabric_kernel.agent.kernel.output import Output
from fabric_kernel.agent.kernel.process import KernelProcess
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.processes import descendants
from fabric_kernel.common.requests import kernel as kernel_requests
from fabric_kernel.common.wire import frames
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.common.wire.jupyter import PROTOCOL

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent

# Jupyter gives a kernel five seconds to exit. One that has reached its exit handlers is waited for longer.
_EXIT_SECONDS, _EXIT_HANDLER_SECONDS = 5.0, 120.0
# These wait for other processes' requests for as long as the kernel lives, and are not work.
_HELPER_PROCESSES = (b"resource_tracker", b"debugpy/adapter")
_OWN_ID = "fabric-agent-"
_OWN_ID_BYTES = _OWN_ID.encode()


class Recorder(Protocol):
    """A job, which takes the kernel's output in place of a host."""

    def sent(self, cell: str) -> None: ...
    def received(self, parts: list[bytes]) -> bool: ...
    def died(self, how: str) -> None: ...


class Service:
    def __init__(self, agent: Agent) -> None:
        self.recorder: Recorder | None = None
        self._agent = agent
        self._process: KernelProcess | None = None
        self._starting = asyncio.Lock()
        self._output = Output(agent.layout.private)
        self._numbers = itertools.count(1)
        self._replies: dict[str, asyncio.Future[Any]] = {}
        self._progress: dict[bytes, Channel] = {}
        self._iopub_works = asyncio.Event()
        self._cells: list[str] = []
        """The ids of unanswered cells. The first is running, or about to."""
        self._interrupted: list[str] = []
        self._count = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._exit: asyncio.Future[bool] | None = None

    @kernel_requests.start.handler
    async def start(self, channel: Channel, fresh: bool = False) -> kernel_requests.Started:
        async with self._starting:
            if self._exit:
                await asyncio.shield(self._exit)
                self._exit = None
            if fresh and (old := self._process):
                self._process = None
                old.kill()
                await asyncio.shield(old.ended)
            if not self._process:
                await self._launch()
        return {"count": self._count, "cell": next(iter(self._cells), None)}

    @kernel_requests.shut_down.handler
    async def shut_down(self, channel: Channel) -> bool:
        async with self._starting:
            if process := self._process:
                self._process = None
                self._exit = asyncio.ensure_future(self._let_exit(process))
        # The host may die meanwhile, and its watchdog then waits for the same exit.
        return await asyncio.shield(self._exit) if self._exit else True

    async def _let_exit(self, process: KernelProcess) -> bool:
        if self._cells:
            self._mark_interrupted(list(self._cells))
            process.interrupt()
        with self._asking(process, "shutdown_request", b"control", restart=False):
            await asyncio.wait([process.ended], timeout=_EXIT_SECONDS)
            if process.runs_exit_handlers:
                await asyncio.wait([process.ended], timeout=_EXIT_HANDLER_SECONDS)
        has_exited = process.ended.done()
        process.kill()
        await process.ended
        return has_exited

    @kernel_requests.attach.handler
    async def attach(self, channel: Channel) -> None:
        channel.listen(self._to_kernel)
        await self._output.serve(channel)

    @kernel_requests.detach.handler
    async def detach(self, channel: Channel) -> None:
        self._output.release()

    @kernel_requests.mark.handler
    async def mark(self, channel: Channel) -> None:
        self._output.event(mark=True)

    @kernel_requests.interrupt.handler
    async def interrupt(self, channel: Channel, cells: list[str] | None = None) -> None:
        self.interrupt_cells(cells or [])

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def interrupt_cells(self, cells: list[str]) -> None:
        if self._process:
            self._mark_interrupted(cells)
            if not cells or (self._cells and self._cells[0] in cells):
                self._process.interrupt()
            self._output.skip_backlog()

    def _mark_interrupted(self, cells: list[str]) -> None:
        self._interrupted = cells
        with contextlib.suppress(OSError):
            replace_text(interrupted_path(self._agent.layout), "\n".join(cells))

    @kernel_requests.activity.handler
    async def activity(self, channel: Channel) -> kernel_requests.Activity:
        # The agent's parent adopts the daemons that cells start, unless it has been killed itself.
        root = self._agent.parent if os.getppid() == self._agent.parent else os.getpid()
        kernels = (self._process, self._agent.spare.child if self._agent.spare else None)
        own = {os.getpid(), *(kernel.pid for kernel in kernels if kernel)}
        own.update(self._agent.service("chunks").autosaver.copy_pids())
        children = sum(pid not in own and not _is_helper(pid) for pid in descendants(root))
        return {"running": bool(self._process), "busy": not self._idle.is_set(), "children": children}

    @kernel_requests.until_idle.handler
    async def until_idle(self, channel: Channel) -> None:
        await self._idle.wait()

    @kernel_requests.operate.handler
    async def operate(self, channel: Channel, function: str, params: dict[str, Any]) -> Any:
        process, number = self._process, next(self._numbers)
        if process is None:
            raise AgentError("The sandbox's kernel is not running.", "crash")
        self._progress[b"%d" % number] = channel
        try:
            with self._asking(process, REQUEST, number=number, function=function, params=params) as reply:
                await asyncio.wait([reply, process.ended], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            with contextlib.suppress(OSError), open(cancel_path(self._agent.layout, number), "w"):
                process.signal(CANCEL_SIGNAL)
            raise
        finally:
            del self._progress[b"%d" % number]
        if not reply.done():
            raise AgentError(f"The kernel {process.ended.result()}.", "crash")
        if "error" in (outcome := reply.result()):
            raise AgentError(outcome["error"], outcome.get("kind", "sandbox"))
        return outcome["value"]

    async def _launch(self) -> None:
        self._iopub_works.clear()
        process = KernelProcess(self._agent, next(self._numbers), self._from_kernel, self._on_progress)
        try:
            # Output published before our subscription arrives is lost, so ask until a status is seen.
            while not self._iopub_works.is_set():
                with self._asking(process, "comm_info_request") as reply:
                    await asyncio.wait([reply, process.ended], return_when=asyncio.FIRST_COMPLETED)
                if not reply.done():
                    said = process.last_words.decode(errors="replace").strip().rpartition("\n")[2]
                    raise AgentError(f"The sandbox's kernel {process.ended.result()} while starting: {said}")
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._iopub_works.wait(), 0.02)
        except BaseException:
            process.kill()
            raise
        self._process = process
        process.ended.add_done_callback(lambda _: self._on_end(process))

    @contextlib.contextmanager
    def _asking(
        self, process: KernelProcess, kind: str, socket: bytes = b"shell", /, **content: Any
    ) -> Iterator[asyncio.Future[Any]]:
        name = f"{_OWN_ID}{next(self._numbers)}"
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        header = {"msg_id": name, "msg_type": kind, "session": "agent", "username": "", "date": date}
        header["version"] = PROTOCOL
        self._replies[name] = asyncio.get_running_loop().create_future()
        try:
            process.send([socket, json.dumps(header).encode(), b"{}", b"{}", json.dumps(content).encode()])
            yield self._replies[name]
        finally:
            del self._replies[name]

    def _to_kernel(self, message: bytes) -> None:
        parts = frames.unpack(message)
        if self._process is None:
            self._output.event(died="is not running")
            return
        self._process.send(parts)
        if parts[0] == b"stdin":
            self._output.withdraw_prompt()
        elif b'"execute_request"' in parts[1]:
            self._cells.append(json.loads(parts[1]).get("msg_id"))
            self._count = json.loads(parts[3]).get("fabric", {}).get("count", self._count)
            self._idle.clear()
            if self.recorder:
                self.recorder.sent(self._cells[-1])

    def _from_kernel(self, parts: list[bytes]) -> None:
        socket, header, parent = parts[:3]
        if _OWN_ID_BYTES in parent:
            if socket == b"iopub":
                self._iopub_works.set()
            elif reply := self._replies.get(json.loads(parent)["msg_id"]):
                reply.set_result(json.loads(bytes(parts[4])))
            # What a restored widget announces is for the frontend; the rest is our own business.
            if b'"comm_' not in header:
                return
        elif socket == b"shell" and b'"execute_reply"' in header:
            self._on_cell_end(json.loads(parent).get("msg_id"))
        if self.recorder and self.recorder.received(parts):
            return
        if parent != b"{}" or not (b'"status"' in header or b'"iopub_welcome"' in header):
            self._output.add(parts)

    def _on_cell_end(self, cell: str) -> None:
        self._output.withdraw_prompt(cell)
        if cell in self._cells:
            self._cells.remove(cell)
        if cell in self._interrupted:  # The parts of a cell that `%fabric` lines split share its id.
            self._mark_interrupted([other for other in self._interrupted if other != cell])
        if not self._cells:
            self._idle.set()

    def _on_progress(self, line: bytes) -> None:
        number, _, text = line.partition(b" ")
        if channel := self._progress.get(number):
            channel.send_nowait(text)

    def _on_end(self, process: KernelProcess) -> None:
        for cell in self._cells:
            self._output.withdraw_prompt(cell)
        self._cells.clear()
        self._idle.set()
        if process is self._process:
            self._process = None
            self._output.event(died=process.ended.result())
            if self.recorder:
                self.recorder.died(process.ended.result())


def _is_helper(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            command = file.read()
    except OSError:
        return False
    return any(name in command for name in _HELPER_PROCESSES)
