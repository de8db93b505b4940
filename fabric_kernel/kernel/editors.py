"""The code that an editor runs unseen. It starts no sandbox, and `undo` does not count it."""

from __future__ import annotations

import ast
import contextlib
import re

from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message, execute_request
from fabric_kernel.supervisor.supervisor import Supervisor

_NOTEBOOK_PATH = re.compile(r"""__vsc_ipynb_file__\s*=\s*(r?"[^"\n]*"|r?'[^'\n]*')""")
_VS_CODES_NAMES = re.compile(r"\b(_+VSCODE_|__vsc_)")
_MAX_SNIPPETS = 20


class Editors:
    def __init__(self, supervisor: Supervisor) -> None:
        self._session = supervisor.session
        self._clients: set[str] = set()
        """The sessions that are known to keep the user's cells in the history."""
        self._setup: list[str] = []
        """What ran before the first cell. Every later kernel process needs it too."""
        self._has_cell_run = False
        supervisor.on_new_kernel.subscribe(self._replay)

    def recognise(self, request: Message) -> bool:
        """Whether an `execute_request` is an editor's own. Call it once for each, in order.

        Such code is kept out of the history and stops no other cell, but so are nbval's real cells. These
        allow no input, and come from a client that never uses the history.
        """
        content, client = request.read(), str(request.header.get("session"))
        code, is_silent = str(content.get("code", "")), bool(content.get("silent"))
        in_history = content.get("store_history", True) and not is_silent
        is_editors = not (in_history or content.get("stop_on_error", True) or "%fabric" in code) and bool(
            content.get("allow_stdin") or client in self._clients or _VS_CODES_NAMES.search(code)
        )
        if in_history or is_editors:
            self._clients.add(client)
        self._has_cell_run |= not (is_editors or is_silent)
        if (is_editors or is_silent) and not self._has_cell_run and (path := _NOTEBOOK_PATH.search(code)):
            with contextlib.suppress(SyntaxError, ValueError):
                self._session.notebook = ast.literal_eval(path[1])
        return is_editors

    def remember(self, code: str) -> None:
        """Note an editor's code once it has run, or has been put off for want of a sandbox."""
        if not self._has_cell_run and code.strip() and len(self._setup) < _MAX_SNIPPETS:
            self._setup.append(code)

    async def _replay(self, sandbox: LiveSandbox) -> None:
        for code in self._setup:
            await sandbox.ask(execute_request(code, silent=True), lambda message: None)
