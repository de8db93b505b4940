"""The code that an editor runs unseen before the first cell. Every later kernel process needs it too."""

from __future__ import annotations

import ast
import contextlib
import re

from fabric_kernel.kernel.cell import Cell
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import execute_request
from fabric_kernel.supervisor.supervisor import Supervisor

_NOTEBOOK_PATH = re.compile(r"""__vsc_ipynb_file__\s*=\s*(r?"[^"\n]*"|r?'[^'\n]*')""")
_MAX_SNIPPETS = 20


class EditorSetup:
    def __init__(self, supervisor: Supervisor) -> None:
        self._session = supervisor.session
        self._snippets: list[str] = []
        self._complete = False
        supervisor.on_new_kernel.subscribe(self._replay)

    def note(self, cell: Cell) -> None:
        self._complete = self._complete or not cell.is_hidden
        if self._complete or not cell.code.strip() or "%fabric" in cell.code:
            return
        if cell.is_from_editor and len(self._snippets) < _MAX_SNIPPETS:
            self._snippets.append(cell.code)
        if path := _NOTEBOOK_PATH.search(cell.code):
            with contextlib.suppress(SyntaxError, ValueError):
                self._session.notebook = ast.literal_eval(path[1])

    async def _replay(self, sandbox: LiveSandbox) -> None:
        for code in self._snippets:
            await sandbox.ask(execute_request(code, silent=True), lambda message: None)
