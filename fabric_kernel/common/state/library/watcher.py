"""Turns the statements that configure libraries into settings that another process can take over."""

from __future__ import annotations

import ast
import collections
import functools
import inspect
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from fabric_kernel.common.state.library import evidence, paths
from fabric_kernel.common.state.library.baselines import Baselines, Said, is_a_switch
from fabric_kernel.common.state.library.getters import getters_of, plain_getter
from fabric_kernel.common.state.library.paths import ABSENT, Path
from fabric_kernel.common.state.library.survey import Change, Survey, generator_state, is_generator
from fabric_kernel.common.state.library.uses import ABOUT_DATA, Finder, Use

# A statement that changes more than this is starting something up.
MAX_CHANGES = 500
# A call that has left no setting this many times is not watched again. Its first may have set the default.
MAX_IN_VAIN = 2
# With only numbers and switches for arguments, such a call can only be about the process.
REPEATABLE = frozenset({"set", "enable", "disable", "use", "limits", "patch", "apply", "autolog"})
REPEATABLE_WITH_TEXT = frozenset(
    {"enable", "disable", "use", "limits", "option", "options", "param", "flags"}
)


class Setting(NamedTuple):
    how: str
    """`module`, `value`, `members`, `generator`, `setter` or `call`."""
    path: Path
    source: str
    """The name of the call or the assignment that made it."""
    detail: Any = None
    """For `members`, the earlier ones. For `setter`, the getter's path, the first arguments, and the value.
    For `call`, the arguments and the keywords."""


class Watcher:
    def __init__(
        self, shell: Any, is_in_workspace: Callable[[str], bool], sources: list[tuple[str, str]]
    ) -> None:
        self._shell, self._sources = shell, sources
        self.finder = Finder(shell.user_ns, is_in_workspace)
        self.settings: dict[Any, Setting] = {}
        """Oldest first, which is the order to apply them in."""
        self.unexplained: dict[str, None] = {}
        """The calls that seem to configure a library, and left no trace that can be carried."""
        self.explained: set[str] = set()
        self._in_vain: collections.Counter[str] = collections.Counter()
        self._traced: set[Any] = set()
        self._undoings: dict[Any, Callable[[], object]] = {}
        self._baselines = Baselines(shell)
        self._covered = 0
        """How many modules there were when the baselines were last added to."""
        self._later: dict[str, Use] = {}
        self._switched: dict[str, None] = {}

    def watch(self, statement: ast.stmt) -> Callable[[bool], None]:
        """Call before the statement runs. Call the result afterwards, with whether it succeeded."""
        self._cover_libraries()
        uses, later = self.finder.in_statement(statement)
        self._later |= {use.name: use for use in later}
        # What this statement changes must be told from what came before.
        self._take_unwatched(_packages_of(uses))
        plain = [use for use in self.finder.plain_calls(statement) if self._in_vain[use.name] < MAX_IN_VAIN]
        if plain and not uses:
            return functools.partial(
                self._finish_plain_calls, plain, Survey(_packages_of(plain), self._shell)
            )
        for use in uses:
            if use.path and not use.call and use.path[0][1] in sys.modules and not _is_patch(use.path):
                self.remember(paths.find(use.path[:-1]), use.path[-1], paths.find(use.path))
        plain = [use for use in plain if all(use.call is not each.call for each in uses)]
        surveyed = [use for use in (*uses, *plain) if (use.call or not use.path) and not plain_getter(use)]
        survey = Survey(_packages_of(surveyed), self._shell) if surveyed else None
        return functools.partial(self._finish, statement, uses, plain, survey, _shared_state(uses))

    def _finish(
        self,
        statement: ast.stmt,
        uses: list[Use],
        plain: list[Use],
        survey: Survey | None,
        shared: Any,
        succeeded: bool,
    ) -> None:
        self.finder.note_aliases(statement)
        self._baselines.renew(_packages_of(uses))
        self._cover_libraries(anyway=isinstance(statement, ast.Import | ast.ImportFrom))
        changes = list(survey.changes()) if survey else []
        self._remember_changes(changes)
        others = [use for use in uses if not (succeeded and self._take(use, statement))]
        # Repeating a call also does its work in compiled code. Undoing its trace is enough to take it back.
        if changes and not others:
            names = {use.name for use in uses}
            self._traced.update(key for key, each in self.settings.items() if each.source in names)
        if survey and others:
            self._take_changes(survey, changes, others[0].name)
        elif survey and plain:
            self._take_plain_calls(plain, survey, changes, succeeded)
        for use in others if succeeded else ():
            is_seeded = any(
                each.how == "generator" or is_generator(paths.find(each.path)) for each in changes
            )
            left_a_trace = is_seeded if "seed" in use.words else bool(changes)
            self._judge(use, left_a_trace or _shared_state(uses)[0] != shared[0])

    def _cover_libraries(self, *, anyway: bool = False) -> None:
        if anyway or self._covered != len(sys.modules):
            self._baselines.cover(self.finder.libraries_in_use())
            self._covered = len(sys.modules)

    def catch_up(self) -> tuple[list[str], list[str]]:
        """Takes in what no watched statement did. Returns the calls and the values that may not follow."""
        self._take_unwatched(None)
        calls = dict(self.unexplained)
        accounted_for = self.explained | {setting.source for setting in self.settings.values()}
        for use in self._later.values():
            if use.path and use.path[0][1] not in sys.modules:
                continue  # It has not run.
            if use.call and "seed" not in use.words and self._take_setter(use):
                continue
            if use.path and not use.call and not _is_patch(use.path):
                self.add(Setting("value", use.path, use.name))
            elif use.configures and use.words.isdisjoint(ABOUT_DATA) and use.name not in accounted_for:
                calls[use.name] = None
        return list(calls), list(self._switched)

    def _take_unwatched(self, packages: frozenset[str] | None) -> None:
        if not (changes := self._baselines.changes(packages)):
            return
        taken = Said((text for _, text in self._sources), self._shell.user_ns).settings_among(changes)
        self._remember_changes(taken)
        for change in taken:
            self._take_change(change, paths.dotted(change.path))
        for change in filter(is_a_switch, changes):
            if ("value", change.path) not in self.settings:
                self._switched[paths.dotted(change.path)] = None
        for use in self._later.values():
            own = [change for change in taken if change.path[0][1].partition(".")[0] in use.packages]
            if use.call and evidence.keeps_an_argument(own, [use.call], self._shell.user_ns):
                self.explained.add(use.name)

    def _finish_plain_calls(self, uses: list[Use], survey: Survey, succeeded: bool) -> None:
        self._take_plain_calls(uses, survey, list(survey.changes()), succeeded)

    def _take_plain_calls(
        self, uses: list[Use], survey: Survey, changes: list[Change], succeeded: bool
    ) -> None:
        calls = [use.call for use in uses if use.call]
        if evidence.shows_a_setting(changes, calls, self._shell.user_ns):
            self._remember_changes(changes)
            self._take_changes(survey, changes, uses[0].name)
        elif succeeded:
            self._in_vain.update({use.name for use in uses})

    def _remember_changes(self, changes: list[Change]) -> None:
        for change in changes:
            if change.how == "value":
                self.remember(change.owner, change.path[-1], change.old)
            elif change.how == "members":
                self.remember_members(change.owner, change.old)

    def _take(self, use: Use, statement: ast.stmt) -> bool:
        """Whether the use itself says what to carry, so that its traces in the library need not be."""
        if use.call:
            return "seed" not in use.words and (self._take_setter(use) or self._take_call(use, statement))
        if use.path and not _is_patch(use.path):
            self.add(Setting("value", use.path, use.name))
        return bool(use.path)

    def _judge(self, use: Use, left_a_trace: bool) -> None:
        """A call that left a trace once may leave none the next time, by setting the same again."""
        if left_a_trace:
            self.explained.add(use.name)
        elif use.configures and use.name not in self.explained and use.words.isdisjoint(ABOUT_DATA):
            self.unexplained[use.name] = None

    def _take_changes(self, survey: Survey, changes: list[Change], source: str) -> None:
        if len(changes) > MAX_CHANGES:
            self.unexplained[source] = None
            return
        for name in survey.new_modules() if changes else ():
            self.add(Setting("module", (("module", name),), source))
        for change in changes:
            self._take_change(change, source)

    def _take_change(self, change: Change, source: str) -> None:
        holder = change.path[:-1] if change.how == "value" else change.path
        if own := _of_this_thread(change.path):
            self.add(Setting("value", own, source))
        elif paths.find(holder) is change.owner:
            earlier = self.settings.get((change.how, change.path))
            first = earlier.detail if earlier else change.old if change.how == "members" else None
            self.add(Setting(change.how, change.path, source, first))

    def _take_setter(self, use: Use) -> bool:
        """A setting that compiled code holds can still be read, where the library has a getter for it."""
        for getter, first_arguments in getters_of(use):
            if (value := paths.find(getter)) is not ABSENT and not inspect.isroutine(value):
                self.add(Setting("setter", use.path, use.name, (getter, first_arguments, value)))
                return True
        return False

    def _take_call(self, use: Use, statement: ast.stmt) -> bool:
        assert use.call
        is_sure_to_have_run = getattr(statement, "value", None) is use.call
        if not (use.configures and is_sure_to_have_run and use.words & REPEATABLE) or use.words & ABOUT_DATA:
            return False
        arguments = tuple(map(self._constant, use.call.args))
        keywords = tuple((each.arg, self._constant(each.value)) for each in use.call.keywords)
        allowed = (type(None), bool, int, float, *([str] if use.words & REPEATABLE_WITH_TEXT else []))
        if not all(type(value) in allowed for value in (*arguments, *dict(keywords).values())):
            return False
        self.add(Setting("call", use.path, use.name, (arguments, keywords)))
        return True

    def _constant(self, node: ast.expr) -> Any:
        return evidence.value_of(node, self._shell.user_ns)

    def add(self, setting: Setting) -> None:
        """It replaces an earlier setting of the same thing."""
        arguments = {"setter": lambda: setting.detail[1], "call": lambda: setting.detail}.get(setting.how)
        key = (setting.how, setting.path, arguments()) if arguments else (setting.how, setting.path)
        if setting.how != "module":
            self.settings.pop(key, None)
        self.settings[key] = setting

    def remember(self, owner: Any, step: paths.Step, old: Any) -> None:
        if owner is not ABSENT:
            self._undoings.setdefault((id(owner), step), lambda: paths.put(owner, step, old))

    def remember_members(self, owner: Any, old: list[Any]) -> None:
        self._undoings.setdefault(id(owner), lambda: refill(owner, old))

    def undo(self) -> None:
        """Takes back what can be, before a snapshot's settings are applied. What left no trace can't be."""
        self._take_unwatched(None)
        self._baselines, self._covered, self._later, self._switched = Baselines(self._shell), 0, {}, {}
        self.settings = {
            key: each
            for key, each in self.settings.items()
            if each.how in ("setter", "call") and key not in self._traced
        }
        while self._undoings:
            self._undoings.popitem()[1]()


def _packages_of(uses: list[Use]) -> frozenset[str]:
    return frozenset().union(*(use.packages for use in uses))


def refill(container: Any, members: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(members)


def _of_this_thread(path: Path) -> Path:
    """The start of `path` that names a thread's own value, if any. Another process may not have made it."""
    for end in range(2, len(path) + 1):
        if path[end - 1][0] == "context" or isinstance(paths.find(path[: end - 1]), threading.local):
            return path[:end]
    return ()


def _is_patch(path: Path) -> bool:
    """`process.patches` carries what is assigned straight to a module or a class."""
    owner = paths.find(path[:-1])
    is_property = path[-1][0] != "attribute" or hasattr(type(owner), path[-1][1])
    return not is_property and (type(owner) is types.ModuleType or isinstance(owner, type))


def _shared_state(uses: list[Use]) -> tuple[Any, Any]:
    """What a library may change outside itself, all of which `process` carries.

    The second part keeps the objects alive whose ids are in the first.
    """
    if not any(use.configures for use in uses):
        return None, None
    generators = [sys.modules["random"]._inst, getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)]
    objects = [*warnings.filters, *dict.values(getattr(sys.modules.get("matplotlib"), "rcParams", {}))]
    random_states = [repr(generator_state(each)) for each in generators if each]
    torch_seed = "torch" in sys.modules and sys.modules["torch"].initial_seed()
    return (dict(os.environ), list(map(id, objects)), random_states, torch_seed), objects
