"""One cell that Fabric has a part in. Each piece runs where cells run when its time comes."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Callable
from typing import Any

from fabric_kernel.commands.cells import Code, Line, Piece, split_around, split_cell
from fabric_kernel.extension.extension import Extension
from fabric_kernel.extension.failures import from_error

# What is about the host's shell itself, and so runs there even after a handoff.
_FOR_THE_HOST = re.compile(r"(%(un|re)?load_ext\s+fabric_kernel|(exit|quit)(\(\))?)\s*(#.*)?\s*")


class Cell:
    def __init__(self, shell: Any, result: Any, find_extension: Callable[[], Extension | None]) -> None:
        """`result` is IPython's record of the cell. Any piece may reload the extension."""
        self._shell, self._result, self._find_extension = shell, result, find_extension
        self._number = result.execution_count or shell.execution_count

    async def run(self, *, from_first_command: bool = False) -> bool:
        """Returns True if it failed, as IPython's `run_ast_nodes` does."""
        self._result.is_fabrics = True
        try:
            pieces = self._pieces(from_first_command)
            with contextlib.ExitStack() as turns:
                for index, piece in enumerate(pieces):
                    if extension := self._find_extension():
                        turns.enter_context(extension.turn(self._number, self._result.info))
                    if await self._run_piece(extension, piece, pieces[index + 1 :]):
                        return True
        except (Exception, KeyboardInterrupt) as error:
            failure = self._result.error_in_exec = from_error(error).with_traceback(None)
            self._shell._showtraceback(type(failure), failure, failure.lines)
            return True
        return False

    def _pieces(self, from_first_command: bool) -> list[Piece]:
        pieces = split_cell(self._result.info.raw_cell)
        while from_first_command and not isinstance(pieces[0], Line):
            del pieces[0]
        return [
            part
            for piece in pieces
            for part in (split_around(piece, _FOR_THE_HOST) if isinstance(piece, Code) else [piece])
        ]

    async def _run_piece(self, extension: Extension | None, piece: Piece, later: list[Piece]) -> bool:
        info = self._result.info
        if not isinstance(piece, Code):
            if extension is None:
                return await self._run_on_host("%fabric", shows_value=False)  # IPython says that it is gone.
            extension.run_command(piece, self._number, info)
            return False
        if extension is None or _FOR_THE_HOST.fullmatch(piece.source):
            return await self._run_on_host(piece.source, shows_value=not later)
        if extension.is_away():
            is_last = not any(isinstance(each, Code) for each in later)
            extension.run_code(piece.source, self._number, info, partial=bool(later), is_last=is_last)
            return False
        with extension.host_code(self._number):
            return await self._run_on_host(piece.source, shows_value=not later)

    async def _run_on_host(self, source: str, *, shows_value: bool) -> bool:
        shell, result = self._shell, self._result
        try:
            code = shell.transform_cell(source)
            name = shell.compile.cache(code, self._number, raw_code=source)
            tree: ast.Module = shell.transform_ast(shell.compile.ast_parse(code, filename=name))
        except (SyntaxError, ValueError, OverflowError) as error:
            result.error_before_exec = error
            shell.showsyntaxerror()
            return True
        mode = shell.ast_node_interactivity
        if result.info.silent or not (shows_value or mode == "all"):
            mode = "none"
        return bool(await shell.run_ast_nodes(tree.body, name, mode, shell.compile, result))
