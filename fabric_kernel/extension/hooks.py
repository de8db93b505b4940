"""Where the extension steps into IPython. Each hook stands on one object, and is taken off again."""

from __future__ import annotations

import ast
import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core.completer import Completion
from IPython.core.magic import no_var_expand

from fabric_kernel.commands.cells import Burst, Code, Line, split_cell
from fabric_kernel.errors import UsageError
from fabric_kernel.extension import questions
from fabric_kernel.extension.cell import Cell
from fabric_kernel.extension.extension import Extension
from fabric_kernel.extension.failures import from_error


class Hooks:
    def __init__(self, shell: Any, extension: Extension) -> None:
        self._shell, self._extension = shell, extension
        self._find_extension = functools.partial(extension.of, shell)
        self._undo = contextlib.ExitStack()
        self._is_ours = False
        self._taken_over: Any = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._install()
        try:
            yield
        finally:
            self._remove()

    def _install(self) -> None:
        shell = self._shell
        self._undo.enter_context(_wrapped(shell, "run_cell_async", self._run_cell))
        self._undo.enter_context(_wrapped(shell, "run_ast_nodes", self._run_statements))
        self._undo.enter_context(_wrapped(shell, "user_expressions", self._evaluate))
        self._undo.enter_context(_wrapped(shell.Completer, "completions", self._complete))
        if kernel := getattr(shell, "kernel", None):
            self._undo.enter_context(_wrapped(kernel, "do_inspect", self._inspect))
        self._undo.enter_context(_wrapped(shell, "run_code", self._run_rest_of_loading_cell))

        @no_var_expand
        def fabric(line: str, cell: str | None = None) -> None:
            """Run cells in a sandbox, and move them between machines. `%fabric help` lists the commands."""
            self._call(Line(line) if cell is None else Burst(line, cell))

        shell.register_magic_function(fabric, "line_cell", "fabric")

    def _remove(self) -> None:
        self._undo.close()
        for magics in self._shell.magics_manager.magics.values():
            magics.pop("fabric", None)

    async def _run_cell(self, usual: Any, raw_cell: str, *arguments: Any, **options: Any) -> Any:
        extension = self._extension
        if not (_has_command(raw_cell) or extension.is_away()):
            with extension.host_code(self._shell.execution_count):
                return await usual(raw_cell, *arguments, **options)
        if options.get("preprocessing_exc_tuple") or not _has_statements(options.get("transformed_cell")):
            options |= {"transformed_cell": "pass\n", "preprocessing_exc_tuple": None}
        self._is_ours = True
        try:
            return await usual(raw_cell, *arguments, **options)
        finally:
            self._is_ours = False

    async def _run_statements(self, usual: Any, *arguments: Any, **options: Any) -> Any:
        if not self._is_ours:
            return await usual(*arguments, **options)
        self._is_ours = False
        return await Cell(self._shell, options["result"], self._find_extension).run()

    async def _run_rest_of_loading_cell(
        self, usual: Any, code: types.CodeType, result: Any = None, **options: Any
    ) -> Any:
        """IPython had begun this cell before there were hooks. Take over at its first `%fabric` line."""
        if result and result is self._taken_over:
            return False
        is_command = "run_line_magic" in code.co_names and "fabric" in code.co_consts
        is_new = result and not hasattr(result, "is_fabrics")
        if not (is_command and is_new and _has_command(result.info.raw_cell)):
            return await usual(code, result, **options)
        failed = await Cell(self._shell, result, self._find_extension).run(from_first_command=True)
        self._taken_over = result
        return failed

    def _call(self, piece: Line | Burst) -> None:
        """A program called the magic, as in `run_line_magic("fabric", "status")`."""
        number = self._shell.execution_count
        try:
            with self._extension.turn(number):
                self._extension.run_command(piece, number, None)
        except (Exception, KeyboardInterrupt) as error:
            raise from_error(error) from None

    def _evaluate(self, usual: Any, expressions: dict[str, str]) -> Any:
        if expressions and self._extension.is_away():
            return questions.evaluate(self._extension, expressions)
        return usual(expressions)

    def _complete(self, usual: Any, text: str, offset: int) -> Iterator[Any]:
        if (found := questions.complete(self._extension, text, offset)) is None:
            yield from usual(text, offset)
        else:
            yield from (Completion(found.start, offset, match, type="") for match in found.matches)

    def _inspect(self, usual: Any, code: str, cursor_pos: int, detail_level: int = 0, *more: Any) -> Any:
        if self._extension.is_away():
            return questions.inspect(self._extension, code, cursor_pos, detail_level)
        return usual(code, cursor_pos, detail_level, *more)


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """`hook` gets the method that it stands in for, then the arguments."""
    usual, was_own, is_on = getattr(owner, name), name in vars(owner), True

    @functools.wraps(usual)
    def method(*arguments: Any, **options: Any) -> Any:
        return hook(usual, *arguments, **options) if is_on else usual(*arguments, **options)

    setattr(owner, name, method)
    try:
        yield
    finally:
        is_on = False  # Another extension may have wrapped it in turn, and then it has to stay.
        if vars(owner).get(name) is method and was_own:
            setattr(owner, name, usual)
        elif vars(owner).get(name) is method:
            delattr(owner, name)


def _has_command(source: str) -> bool:
    try:
        return not all(isinstance(piece, Code) for piece in split_cell(source))
    except UsageError:
        return True


def _has_statements(source: str | None) -> bool:
    """Whether IPython gets as far as running it. The sandbox's Python may read what this one can't."""
    try:
        return bool(ast.parse(source or "").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
