"""What a frontend (kernel, extension, command line) shows to the user."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox.messages import Message
from fabric_kernel.supervisor.outputs import Outputs

if TYPE_CHECKING:
    from fabric_kernel.sandbox.live import LiveSandbox


class Frontend(Reporter):
    @functools.cached_property
    def outputs(self) -> Outputs:
        """A frontend with cells puts here all that it shows."""
        return Outputs()

    def write(self, stream: str, text: str) -> None:
        """Print to the cell's "stdout" or "stderr"."""

    def show(self, bundle: dict[str, Any]) -> None:
        """Display a result, given by MIME type."""

    def show_live(self, bundle: dict[str, Any]) -> Callable[[dict[str, Any]], None] | None:
        """As `show`. Returns a way to replace it later, even from another cell, where that is possible."""
        self.show(bundle)
        return None

    async def replay(self, kind: str, content: dict[str, Any]) -> None:
        """Show a recorded Jupyter message, by default as text. It waits rather than leave any out."""
        match kind, content:
            case "stream", {"name": stream, "text": text}:
                self.write(stream, text)
            case "error", {"traceback": lines}:
                self.write("stderr", "\n".join([*lines, ""]))
            case "display_data", {"data": {"text/plain": str() as text}}:
                self.write("stdout", f"{text}\n")
        await asyncio.sleep(0)

    def taking_prompts(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile, the cell that this one runs beside asks for input here."""
        return contextlib.nullcontext()

    def end_progress(self) -> None:
        """Take away the progress line, if one is showing."""

    def relay(self, message: Message) -> None:
        """Pass on a message from the current sandbox's kernel."""

    def kernel_changed(self) -> None:
        """The process that ran cells is no more, or no longer current: its widgets and requests are over."""


class LinkNews:
    """Tells each cell once that the link is down, and then that it is back."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._told = reporter, False

    def begin_cell(self) -> None:
        self._told = False

    def tell(self, sandbox: LiveSandbox | None, *, in_cell: bool) -> None:
        trouble = sandbox and sandbox.trouble
        if trouble and in_cell and not self._told:
            self._told = True
            self._reporter.notice(f"Reconnecting to the sandbox, where work goes on. {trouble}")
        elif self._told and not trouble:
            self._told = False
            if sandbox and sandbox.is_connected:
                self._reporter.notice("Reconnected.")
