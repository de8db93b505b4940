"""Shows Fabric's words and a sandbox's output through the host's own IPython. None of it is ever run."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import functools
import getpass
import os
import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from fabric_kernel.commands.progress import ProgressLine
from fabric_kernel.config.log import log
from fabric_kernel.errors import FabricError
from fabric_kernel.extension.bridge import Bridge
from fabric_kernel.reporter import printable
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message, encode
from fabric_kernel.sandbox.tasks import Tasks
from fabric_kernel.supervisor.frontend import Frontend

_WIDGET = "application/vnd.jupyter.widget-view+json"
_END_OF_INPUT = "\x04"
_MAX_BACKLOG = 64 << 20


class Screen(Frontend):
    """Its public methods belong to the loop. What they show, the shell's thread draws while it waits."""

    def __init__(self, shell: Any, bridge: Bridge) -> None:
        self.running_in: LiveSandbox | None = None
        """Where the user's code runs now."""
        self._shell, self._bridge = shell, bridge
        self._kernel = getattr(shell, "kernel", None)
        self._in_cell = False
        self._held_notices: deque[str] = deque(maxlen=50)
        self._progress = ProgressLine(self._show_progress)
        self._progress_drawn = False
        self._tasks = Tasks(self)
        self._posted = self._drawn = 0
        self._kept_as = ""
        self._prompt: Message | None = None
        """From a cell that an earlier owner sent. The next cell asks it."""
        self._dropping = self._told_of_widgets = False

    def begin_cell(self) -> None:
        self._in_cell = True
        while self._held_notices:
            self.notice(self._held_notices.popleft())

    def end_cell(self) -> None:
        self.end_progress()
        self._in_cell = False

    @contextlib.contextmanager
    def keeping_output(self, number: int, code: str) -> Iterator[None]:
        self._kept_as = str(number)
        kept = self.outputs.begin(self._kept_as, number, code)
        try:
            yield
        finally:
            self._kept_as = ""
            kept.ended.set()

    def code_begins(self, sandbox: LiveSandbox) -> None:
        self.running_in, prompt, self._prompt = sandbox, self._prompt, None
        if prompt:
            self.relay(prompt)

    def kernel_changed(self) -> None:
        self._prompt = None

    def notice(self, text: str) -> None:
        if self._in_cell:
            self.write("stderr", f"Fabric: {printable(text)}\n")
        elif text not in self._held_notices:
            self._held_notices.append(text)

    def warn(self, text: str) -> None:
        self.write("stderr", f"Fabric: {printable(text)}\n")
        if self._kernel and not self._in_cell:
            self.notice(text)  # The cell that it went to may be out of sight.

    def progress(self, text: str, done: float | None = None, total: float | None = None) -> None:
        if self._in_cell and not self.is_quiet and not self.running_in:
            self._progress.update(text, done, total)

    def end_progress(self) -> None:
        self._progress.end()

    @property
    def allows_input(self) -> bool:
        return bool(getattr(self._kernel, "_allow_stdin", True))

    @property
    def can_ask(self) -> bool:
        somebody = self.allows_input if self._kernel else bool(sys.stdin and sys.stdin.isatty())
        return self._in_cell and somebody and not self.is_quiet

    async def ask(self, prompt: str, *, secret: bool = False) -> str:
        if self.can_ask:
            with contextlib.suppress(EOFError):
                return await self._read(prompt, secret=secret)
        return await super().ask(prompt, secret=secret)

    def write(self, stream: str, text: str) -> None:
        self._post("stream", {"name": stream, "text": text}, len(text))

    def show(self, bundle: dict[str, Any]) -> None:
        self._post("display_data", {"data": bundle})

    def show_live(self, bundle: dict[str, Any]) -> Callable[[dict[str, Any]], None] | None:
        if self._kernel is None:
            return super().show_live(bundle)
        transient = {"display_id": os.urandom(8).hex()}
        self._post("display_data", {"data": bundle, "transient": transient})
        return lambda newer: self._post("update_display_data", {"data": newer, "transient": transient})

    async def replay(self, kind: str, content: dict[str, Any]) -> None:
        self._post(kind, content, len(str(content)))
        await asyncio.sleep(0)
        while self._posted - self._drawn > _MAX_BACKLOG // 2:
            await asyncio.sleep(0.02)

    def relay(self, message: Message) -> None:
        if message.kind == "input_request" and self.running_in:
            self._tasks.start(self._answer(self.running_in, message), "Reading your input")
        elif message.kind in ("input_request", "execute_reply"):
            self._prompt = message if message.kind == "input_request" else None
        elif message.kind == "error" and self.running_in:
            # The reply shows it, and fails the cell.
            self.outputs.add(self._kept_as, "error", message.content)
        elif message.socket == "iopub":
            self._post(message.kind, message.read(), len(message.content), message.content)

    async def _answer(self, sandbox: LiveSandbox, request: Message) -> None:
        content = request.read()
        try:
            value = await self._read(str(content.get("prompt", "")), secret=bool(content.get("password")))
        except InterruptedError:
            return
        except (EOFError, OSError, NotImplementedError, FabricError):
            value = _END_OF_INPUT
        with contextlib.suppress(FabricError):
            sandbox.send(Message.new("stdin", "input_reply", {"value": value}, request.header))

    async def _read(self, prompt: str, *, secret: bool) -> str:
        self.end_progress()
        # Looked up late, because ipykernel replaces both for the length of each cell.
        return await self._bridge.in_shell(lambda: (getpass.getpass if secret else builtins.input)(prompt))

    def _show_progress(self, kind: str, content: dict[str, Any]) -> None:
        if self._kernel:
            self._post(kind, content)
        else:
            self._bridge.post(functools.partial(self._draw_line, content["data"].get("text/plain", "")))

    def _post(self, kind: str, content: dict[str, Any], size: int = 0, encoded: bytes = b"") -> None:
        if isinstance(data := content.get("data"), dict) and data.pop(_WIDGET, None):
            if not self._told_of_widgets:
                self.notice("A sandbox's widgets need the Fabric kernel. Here they show as text.")
            self._told_of_widgets = True
        self.outputs.add(self._kept_as, kind, encoded or encode(content))
        flooded = self._posted - self._drawn > _MAX_BACKLOG and kind != "execute_result"
        if flooded and not self._dropping:
            text = "\nFabric: Some output was left out here, because it came faster than it was shown.\n"
            self._bridge.post(lambda: self._draw("stream", {"name": "stderr", "text": text}, 0))
        self._dropping = flooded
        if not flooded:
            self._posted += size
            self._bridge.post(lambda: self._draw(kind, content, size))

    def _draw(self, kind: str, content: dict[str, Any], size: int) -> None:
        self._drawn += size
        self._draw_line("")
        publisher = self._shell.display_pub
        data, metadata, transient = (_object(content.get(key)) for key in ("data", "metadata", "transient"))
        try:
            if kind == "stream":
                _print(sys.stderr if content["name"] == "stderr" else sys.stdout, content["text"])
            elif kind == "error":
                _print(sys.stderr, "\n".join([*content["traceback"], ""]))
            elif kind == "clear_output":
                publisher.clear_output(wait=bool(content.get("wait")))
            elif kind == "execute_result":
                self._draw_result({"text/plain": "", **data}, metadata)
            elif kind in ("display_data", "update_display_data"):
                publisher.publish(data, metadata, transient=transient, update=kind != "display_data")
        except Exception:  # A sandbox may send any shape, and IPython trusts its callers.
            log.exception("A sandbox's output could not be shown")

    def _draw_result(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        hook = self._shell.displayhook
        hook.start_displayhook()
        hook.write_output_prompt()
        hook.write_format_data(data, metadata)
        hook.finish_displayhook()

    def _draw_line(self, text: str) -> None:
        """A terminal's line of progress."""
        if (text or self._progress_drawn) and sys.stderr.isatty():
            _print(sys.stderr, f"\r\x1b[K{text[: shutil.get_terminal_size().columns - 1]}")
        self._progress_drawn = bool(text)


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _print(stream: Any, text: str) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    stream.write(text.encode(encoding, "replace").decode(encoding))
    stream.flush()
