"""What must be noted while cells run: their source, what they bind, and how the process began."""

from __future__ import annotations

import ast
import contextlib
import linecache
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from fabric_kernel.common.state.bindings import Bindings
from fabric_kernel.common.state.cells import Facts, bound_names, magic_bodies
from fabric_kernel.common.state.library.artifacts import follow_the_workspace
from fabric_kernel.common.state.statements import Log, Running, Statement

if TYPE_CHECKING:
    from fabric_kernel.common.state.library.watcher import Watcher

NO_FILE = "<unknown>"

user_reducers: dict[type, Callable[[Any], Any]] = {}


def register_reducer(kind: type, function: Callable[[Any], Any]) -> None:
    """Teaches Fabric to carry instances of `kind` and of its subclasses.

    `function(instance)` returns what `__reduce__` would: at least `(rebuild, arguments)`. It must not
    change the instance. A registration travels with the state.
    """
    if not isinstance(kind, type) or not callable(function):
        raise TypeError("register_reducer takes a class, then a function that reduces its instances.")
    user_reducers[kind] = function


def flat_config(shell: Any) -> dict[str, Any]:
    """IPython's configuration by the names that `%config` takes."""
    sections = {name: section for name, section in shell.config.items() if isinstance(section, dict)}
    return {
        f"{name}.{trait}": value for name, section in sections.items() for trait, value in section.items()
    }


def _is_timed(node: ast.stmt) -> bool:
    """Whether it is a `%time` or a `%%time`, which runs all its statements at once."""
    match getattr(node, "value", None):
        case ast.Call(ast.Attribute(_, "run_cell_magic" | "run_line_magic"), [ast.Constant("time"), *_]):
            return True
    return False


class Session:
    """What one shell's cells have done, and the state of its process before the first of them."""

    def __init__(self, shell: Any, workspace: str, secret_names: list[str]) -> None:
        self.shell = shell
        self.workspace = os.path.abspath(workspace)
        self.real_workspace = os.path.realpath(workspace)
        self.secret_names = set(secret_names)
        # A save may run in a forked child.
        self.process_id = os.getpid()
        # Each text that was compiled, oldest first, with its file name. Magics give none.
        self.sources: list[tuple[str, str]] = []
        # The number and text of the cell that last bound each name.
        self.origins: dict[str, tuple[int | None, str]] = {}
        self.bindings = Bindings(shell)
        self.first_environment = dict(os.environ)
        self.first_raw_environment = dict(os.environ._data)  # type: ignore[attr-defined]
        self.first_path = list(sys.path)
        self.first_streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self.first_filters = list(warnings.filters)
        self.first_loggers = set(logging.root.manager.loggerDict)
        self.first_extensions = set(shell.extension_manager.loaded)
        self.first_config = flat_config(shell)
        self.first_hidden = set(shell.user_ns_hidden)
        self.statements = Log()
        # The variables that the last load could not bring.
        self.lost: list[str] = []
        self.owes_a_collection = False
        self._libraries: Watcher | None = None
        # By file name, the statements of a cell that have yet to run, and the cell's lines.
        self._upcoming: dict[str, tuple[Iterator[ast.stmt], list[str]]] = {}
        self._begun: list[tuple[Running, Callable[[bool], None] | None]] = []
        self._finished: list[Statement] = []
        self._caches: dict[Any, Any] = {}
        self._running: list[str] = []
        self._recall_earlier_cells()

    def cache(self, factory: Callable[[], Any]) -> Any:
        """The one result of `factory` that lasts as long as this session."""
        if factory not in self._caches:
            self._caches[factory] = factory()
        return self._caches[factory]

    def facts(self) -> Facts:
        """What the text of all cells so far says."""
        facts: Facts = self.cache(Facts)
        facts.catch_up(self.sources)
        return facts

    def libraries(self) -> Watcher:
        """It is imported at its first use, which keeps it out of the kernel's start."""
        if self._libraries is None:
            from fabric_kernel.common.state.library.watcher import Watcher

            self._libraries = Watcher(self.shell, self.holds, self.sources)
        return self._libraries

    def has_configured(self, module: str, name: str) -> bool:
        """Whether a cell's call has bound this name in a library, so that a new import would not."""
        path = (("module", module), ("field", name))
        return self._libraries is not None and ("value", path) in self._libraries.settings

    def holds(self, path: str) -> bool:
        """Whether an absolute path is in the workspace."""
        return (path + os.sep).startswith((self.workspace + os.sep, self.real_workspace + os.sep))

    def watch(self) -> None:
        parse, run = self.shell.compile.ast_parse, self.shell.run_code

        def parse_and_record(source: str, filename: str = NO_FILE, symbol: str = "exec") -> Any:
            tree = parse(source, filename, symbol)
            self.sources.append((filename, source))
            if filename != NO_FILE:
                self._upcoming[filename] = iter(tree.body), source.split("\n")
            elif self._begun and _is_timed(self._begun[0][0].node):
                self._begin_statements(tree.body, source.split("\n"))
            return tree

        def note_and_run(code: Any, *arguments: Any, **keywords: Any) -> Any:
            """IPython runs each top-level statement on its own. This adds no frame under the user's code."""
            statements, lines = self._upcoming.get(getattr(code, "co_filename", ""), (iter(()), []))
            self._begin_statements(list(islice(statements, 1)), lines)
            return run(code, *arguments, **keywords)

        self.shell.run_code = note_and_run
        self.shell.compile.ast_parse = parse_and_record
        self.shell.events.register("pre_run_cell", self._begin_cell)
        self.shell.events.register("post_run_cell", self._end_cell)

    def _begin_cell(self, info: Any) -> None:
        self._running.append(info.raw_cell)

    def _begin_statements(self, nodes: list[ast.stmt], lines: list[str]) -> None:
        self._finish_statements(succeeded=True)
        for node in nodes:
            running, finish_watching = Running(node, lines, self.shell.user_ns), None
            if running.may_reach_a_library:
                with self._naming_failures(node):
                    follow_the_workspace(self.workspace)
                    finish_watching = self.libraries().watch(node)
            self._begun.append((running, finish_watching))

    def _finish_statements(self, *, succeeded: bool) -> None:
        begun, self._begun = self._begun, []
        for running, finish_watching in begun:
            with self._naming_failures(running.node):
                if statement := running.finish(self.workspace):
                    self._finished.append(statement)
                if finish_watching:
                    finish_watching(succeeded)

    @contextlib.contextmanager
    def _naming_failures(self, node: ast.stmt) -> Iterator[None]:
        """A library's odd object must not fail the user's cell. The next save names the statement."""
        try:
            yield
        except Exception:
            called = next((each.func for each in ast.walk(node) if isinstance(each, ast.Call)), None)
            self.libraries().unexplained[getattr(called, "attr", getattr(called, "id", "a statement"))] = None

    def _end_cell(self, result: Any) -> None:
        self._finish_statements(succeeded=getattr(result, "success", True))
        if self._running:
            text = self._running.pop()
            # A cell that a magic runs belongs to the cell around it.
            if not self._running:
                cell = getattr(result, "execution_count", None), text
                self.origins.update(dict.fromkeys(self.bindings.bound_by(text), cell))
                self.statements += [statement._replace(cell=cell[0]) for statement in self._finished]
                self._finished, self._upcoming = [], {}

    def _recall_earlier_cells(self) -> None:
        numbers = getattr(self.shell.compile, "_filename_map", {})
        if not numbers:
            return
        typed = self.shell.history_manager.input_hist_raw
        for filename, number in numbers.items():
            text = "".join(linecache.getlines(filename))
            bodies = [self.shell.transform_cell(body) for body in magic_bodies(text)]
            self.sources += [(filename, text), *((NO_FILE, body) for body in bodies)]
            cell = (number, typed[number] if 0 < number < len(typed) else text)
            for part in (text, *bodies):
                self.origins.update(dict.fromkeys(bound_names(part), cell))
        # What the cells mention is taken for their doing.
        said = "\n".join(text for _, text in self.sources)
        for name in list(self.first_environment):
            if f'"{name}"' in said or f"'{name}'" in said or f"'{name}=" in said or f"'{name} " in said:
                del self.first_environment[name]
        self.first_path = [
            entry
            for entry in self.first_path
            if not (entry and (self.holds(entry) or f'"{entry}"' in said or f"'{entry}'" in said))
        ]
        self.first_extensions = {
            name for name in self.first_extensions if f"{name.rpartition('.')[2]}')" not in said
        }
        self.first_config = {name: value for name, value in self.first_config.items() if name not in said}
        if "warnings." in said:
            self.first_filters = []


def track(shell: Any, workspace: str, secret_names: list[str]) -> None:
    """Starts watching `shell`. Cells that it has already run are recalled from its history."""
    if (session := getattr(shell, "fabric_session", None)) is None:
        shell.fabric_session = Session(shell, workspace, secret_names)
        shell.fabric_session.watch()
    else:
        session.workspace, session.real_workspace = os.path.abspath(workspace), os.path.realpath(workspace)
        session.secret_names.update(secret_names)


def session_of(shell: Any) -> Session:
    if not hasattr(shell, "fabric_session"):
        track(shell, os.getcwd(), [])
    return shell.fabric_session
