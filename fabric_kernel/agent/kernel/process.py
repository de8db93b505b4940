"""One ipykernel process and the sockets that lead to it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fabric_kernel.agent import descriptors
from fabric_kernel.agent.kernel.addresses import Addresses
from fabric_kernel.agent.kernel.interpreter import Interpreter
from fabric_kernel.agent.kernel.traffic import Traffic
from fabric_kernel.common.processes import kill_tree, send_signal
from fabric_kernel.common.wire.jupyter import DELIMITER

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent

_BATCH = 200
_LARGE = 1 << 20


class KernelProcess:
    """Messages are lists of parts: the socket's name, header, parent, metadata, content, then buffers."""

    def __init__(
        self,
        agent: Agent,
        number: int,
        on_message: Callable[[list[bytes]], None],
        on_progress: Callable[[bytes], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[str] = self._loop.create_future()
        """Says how the process ended."""
        self.last_words = b""
        self._agent, self._on_message, self._on_progress = agent, on_message, on_progress
        self._addresses = Addresses(os.path.join(agent.layout.sockets, f"kernel{number}"))
        self._sockets: dict[bytes, Any] = {}
        self._kills_before = _out_of_memory_kills()
        self._partial_line = b""
        interpreter = self._interpreter = self._start()
        self._child, self._progress = interpreter.child, interpreter.progress
        assert self._child.stdout
        with self._child.stdout as output:
            self._output = descriptors.readable(os.dup(output.fileno()))
        for descriptor, reader in ((self._output, self._read_output), (self._progress, self._read_progress)):
            self._loop.add_reader(descriptor, reader)
        self._traffic = Traffic(agent.service("chunks").autosaver, self.pid)
        threading.Thread(target=self._await_end, daemon=True).start()
        self._connect()

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def runs_exit_handlers(self) -> bool:
        return os.path.exists(f"{self._addresses.file}.exiting")

    def send(self, parts: list[bytes]) -> None:
        if socket := self._sockets.get(parts[0]):
            socket.send_multipart([DELIMITER, self._addresses.sign(parts[1:5]), *parts[1:]])
            self._traffic.sent(parts)
            # Sending can swallow the edge that says that a message has arrived.
            self._loop.call_soon(self._receive, parts[0])

    def interrupt(self) -> None:
        self.signal(signal.SIGINT)

    def signal(self, number: int) -> None:
        if not self.ended.done():
            self._interpreter.signal(number)

    def kill(self) -> None:
        if not self.ended.done():
            kill_tree(self.pid)

    def _start(self) -> Interpreter:
        agent = self._agent
        folder = agent.folder if os.path.isdir(agent.folder) else agent.layout.workspace
        interpreter, agent.spare = agent.spare, None
        if interpreter and not interpreter.suits(agent.python, agent.env):
            interpreter.discard()
            interpreter = None
        interpreter = interpreter or Interpreter(agent.python, agent.env, folder)
        interpreter.begin(
            agent.env,
            connection_file=self._addresses.file,
            folder=folder,
            layout=agent.layout._asdict(),
            secret_names=agent.secret_names,
        )
        return interpreter

    def _connect(self) -> None:
        import zmq

        self._zmq = zmq
        for name in ("shell", "iopub", "stdin", "control"):
            socket: Any = zmq.Context.instance().socket(zmq.SUB if name == "iopub" else zmq.DEALER)
            socket.linger, socket.sndhwm, socket.rcvhwm, socket.reconnect_ivl = 0, 0, 0, 5
            if name == "iopub":
                socket.subscribe(b"")
            else:
                # An input request goes to the identity that sent the cell.
                socket.identity = b"fabric"
            socket.connect(self._addresses.of(name))
            self._sockets[name.encode()] = socket
            self._loop.add_reader(socket.fileno(), self._receive, name.encode())
            self._receive(name.encode())

    def _receive(self, name: bytes) -> bool:
        """Pass on a batch of messages, and say whether more are waiting."""
        socket = self._sockets.get(name)
        for _ in range(_BATCH):
            if not socket or not socket.getsockopt(self._zmq.EVENTS) & 1:
                return False
            # A large output is copied once, when it is packed, and not here as well.
            frames = [
                each.buffer if len(each) > _LARGE else each.bytes
                for each in socket.recv_multipart(copy=False)
            ]
            if DELIMITER in frames:
                signature, *signed = frames[frames.index(DELIMITER) + 1 :]
                if not self._addresses.has_signed(signed[:4], signature):
                    continue
                parts = [name, *signed]
                self._traffic.received(parts)
                self._on_message(parts)
        self._loop.call_soon(self._receive, name)
        return True

    def _read(self, descriptor: int) -> bytes:
        try:
            data = descriptors.read(descriptor, 1 << 16)
        except BlockingIOError:
            return b""
        if not data:
            self._loop.remove_reader(descriptor)
        return data

    def _read_output(self) -> None:
        self.last_words = (self.last_words + self._read(self._output))[-2000:]

    def _read_progress(self) -> None:
        *lines, self._partial_line = (self._partial_line + self._read(self._progress)).split(b"\n")
        for line in lines:
            self._on_progress(line)

    def _await_end(self) -> None:
        code = self._child.wait()
        self._loop.call_soon_threadsafe(self._finish, code)

    def _finish(self, code: int) -> None:
        if sys.platform != "win32":
            send_signal(-self.pid, signal.SIGKILL)
        self.last_words = b"".join([self.last_words, *descriptors.last_output(self._output)])[-2000:]
        self._read_progress()
        for name in self._sockets:
            while self._receive(name):
                pass
        for socket in self._sockets.values():
            self._loop.remove_reader(socket.fileno())
            socket.close()
        self._sockets.clear()
        self._loop.remove_reader(self._output)
        self._loop.remove_reader(self._progress)
        descriptors.close(self._progress)
        descriptors.close(self._output)
        self._traffic.ended()
        self.ended.set_result(self._describe(code))

    def _describe(self, code: int) -> str:
        if code > 0xC0000000:  # Windows's codes for faults.
            return f"crashed with code 0x{code:X}"
        if code >= 0:
            return f"exited with code {code}"
        if -code == signal.SIGKILL:
            certain = _out_of_memory_kills() > self._kills_before
            return (
                "ran out of memory and was killed" if certain else "was killed (SIGKILL), perhaps for memory"
            )
        names = {int(known): known.name for known in signal.Signals}
        return f"crashed with {names.get(-code, -code)} ({signal.strsignal(-code)})"


def _out_of_memory_kills() -> int:
    if sys.platform == "linux":
        for path in (
            "/sys/fs/cgroup/memory.events",
            "/sys/fs/cgroup/memory/memory.oom_control",
            "/proc/vmstat",
        ):
            with contextlib.suppress(OSError), open(path) as counters:
                for line in counters:
                    if line.startswith("oom_kill "):
                        return int(line.split()[1])
    return 0
