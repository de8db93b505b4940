"""Shallow copies of all the mutable objects in a library, to find what one statement changes in them."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import logging
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from operator import is_
from typing import Any, NamedTuple

from fabric_kernel.common.state.library.paths import ABSENT, Path, Step

MAX_OBJECTS = 100_000
MAX_DEPTH = 7
MAX_HELPER_MODULES = 5
# A larger container is compared, but what it holds is not; and a much larger one is data, not settings.
MAX_FOLLOWED = 2000
MAX_COPIED = 100_000
MAX_GROWTH = 100
# What a library works out for itself, or notes about the process that it runs in.
TRANSIENT = re.compile(
    r"^__|^_abc_|cache|memo(?!ry)|(^|_)(locks?|pid|pool|threads|initiali[sz]ed|started|loaded|running|ready|"
    r"warned|imported|patched|telemetry)$",
    re.IGNORECASE,
)
_NO_HELPERS = frozenset({*sys.stdlib_module_names, "__main__"})
_SIZES = re.compile(r"size|max|limit|dir|path|num|(^|_)n_", re.IGNORECASE)
_LEAVES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, property, classmethod, staticmethod, frozenset}
    | {types.BuiltinFunctionType, types.MethodType, types.MemberDescriptorType, types.GetSetDescriptorType}
    | {types.MethodDescriptorType, types.WrapperDescriptorType, re.Pattern}
)
_KERNELS_PACKAGES = ("IPython", "ipykernel", "tornado", "zmq", "fabric_kernel")
_NUMBERS_AND_TEXT = (int, float, bool, str)
_WEAK = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_MAPPINGS = (dict, *_WEAK)
_PLAIN_OBJECTS = (types.SimpleNamespace, threading.local, collections.ChainMap, collections.UserDict)
_SHELL: Path = (("module", "IPython"), ("attribute", "get_ipython"), ("call", ()))


class Change(NamedTuple):
    how: str
    """`value` for the path's last step, `members` for a list or a set, `generator` for random state."""
    path: Path
    owner: Any
    old: Any


def names_in(module: Any) -> dict[str, Any]:
    """Unlike `vars`, it does not make a lazy module load."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(False) if hasattr(generator, "get_state") else generator.bit_generator.state


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def is_generator(value: Any) -> bool:
    kind = type(value)
    is_numpys = kind.__name__ in ("RandomState", "Generator") and kind.__module__.startswith("numpy.")
    return is_numpys or (issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom))


def _contents(kind: str, value: Any) -> Any:
    if kind == "item":
        return dict(dict.items(value) if isinstance(value, dict) else value.items())
    if kind == "members":
        return list(value)
    if kind == "context":
        return {None: held} if (held := value.get(ABSENT)) is not ABSENT else {}
    if kind == "generator":
        return value.getstate() if isinstance(value, random.Random) else repr(generator_state(value))
    if isinstance(value, logging.Logger):
        return {name: getattr(value, name) for name in ("level", "propagate", "disabled")}
    if isinstance(value, type):
        return dict(vars(value))
    fields = dict(object.__getattribute__(value, "__dict__")) if type(value).__dictoffset__ else {}
    if isinstance(value, threading.local):
        fields = dict(vars(value))
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    fields[name] = slot.__get__(value)
                except AttributeError:
                    continue
    return fields


class Survey:
    def __init__(self, packages: Iterable[str], shell: Any, *, lasting: bool = False) -> None:
        """One that is `lasting` leaves out the containers that would keep the user's objects alive."""
        self._packages, self._is_lasting = frozenset(packages), lasting
        self._modules = self._modules_now()
        self._copies: list[tuple[str, Path, Any, Any]] = []
        self._seen = {
            id(each) for each in (shell, shell.user_ns, sys.modules, sys.path, vars(sys.modules["builtins"]))
        }
        layer: list[tuple[Path, Any]] = [
            ((("module", name),), sys.modules.get(name)) for name in self._modules
        ]
        self._seen.update(id(names_in(module)) for _, module in layer)
        layer += () if lasting else self._shared_objects(shell)
        self._descend(layer)
        # A library may keep its registers in a small package that is made for that.
        kinds = {type(value) for _, _, value, _ in self._copies}
        met = {str(kind.__module__).partition(".")[0] for kind in kinds} - self._packages - _NO_HELPERS
        sizes = collections.Counter(name.partition(".")[0] for name in list(sys.modules))
        if helpers := {package for package in met if sizes[package] <= MAX_HELPER_MODULES}:
            self._packages |= helpers
            self.add_new_modules()

    def add_new_modules(self) -> None:
        known = set(self._modules)
        added = [name for name in self._modules_now() if name not in known]
        self._modules += added
        self._descend([((("module", name),), sys.modules.get(name)) for name in added])

    def renew(self) -> None:
        """Takes the same objects' present contents for the old ones."""
        for number, (kind, path, value, old) in enumerate(self._copies):
            with contextlib.suppress(RuntimeError):  # Another thread is changing it.
                if not self._is_a_cache(kind, value, old):
                    self._copies[number] = kind, path, value, _contents(kind, value)

    def _is_a_cache(self, kind: str, value: Any, old: Any) -> bool:
        """Over a whole session, a mapping may grow by millions."""
        return self._is_lasting and kind == "item" and dict.__len__(value) > len(old) + MAX_GROWTH

    def _descend(self, layer: list[tuple[Path, Any]]) -> None:
        for _ in range(MAX_DEPTH):
            layer = [part for path, value in layer for part in self._visit(path, value)]

    def _modules_now(self) -> list[str]:
        """Public ones first, since a path through them is likelier to hold in another version."""
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._packages]
        return sorted(names, key=lambda name: (name.count("."), "._" in name, name))

    def _shared_objects(self, shell: Any) -> Iterator[tuple[Path, Any]]:
        """What a library configures outside itself: its loggers, and IPython's formatters."""
        known = [
            name for name in list(logging.root.manager.loggerDict) if name.partition(".")[0] in self._packages
        ]
        for name in sorted({*self._packages, *known}):
            if name in self._packages or isinstance(logging.root.manager.loggerDict[name], logging.Logger):
                yield (
                    (("module", "logging"), ("attribute", "getLogger"), ("call", (name,))),
                    logging.getLogger(name),
                )
        formatters = (*_SHELL, ("attribute", "display_formatter"), ("attribute", "formatters"))
        for mime, formatter in shell.display_formatter.formatters.items():
            yield (*formatters, ("item", mime), ("attribute", "type_printers")), formatter.type_printers

    def _kinds(self, path: Path, value: Any) -> tuple[str, ...]:
        """The ways in which `value` holds things that a statement could change."""
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            return ("field",) if len(path) == 1 else ()
        if issubclass(kind, type):
            return (
                ("field",) if str(vars(value).get("__module__")).partition(".")[0] in self._packages else ()
            )
        if is_generator(value):
            return ("generator",)
        if kind is contextvars.ContextVar:
            return ("context",)
        package = str(kind.__module__).partition(".")[0]
        has_fields = issubclass(kind, _PLAIN_OBJECTS) or (
            package not in sys.stdlib_module_names and package != "__main__"
        )
        fields = ("field",) if has_fields or (kind is logging.Logger and path[0][1] == "logging") else ()
        if issubclass(kind, _MAPPINGS):
            return (
                ("item", *fields) if not isinstance(value, dict) or dict.__len__(value) < MAX_COPIED else ()
            )
        if kind in (list, set, collections.deque) or (kind is tuple and len(value) < 4):
            return ("members",) if len(value) < MAX_COPIED else ()
        return fields

    def _visit(self, path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
        if id(value) in self._seen or len(self._seen) > MAX_OBJECTS:
            return
        if type(value) is types.FunctionType:
            yield from _closure(path, value)
            return
        kinds = self._kinds(path, value)
        if self._is_lasting and not _may_be_kept(value, kinds):
            return
        if kinds:
            self._seen.add(id(value))
        for kind in kinds:
            try:
                contents = _contents(kind, value)
            except (AttributeError, RuntimeError, TypeError):  # A proxy, or another thread is changing it.
                continue
            self._copies.append((kind, path, value, contents))
            if (
                kind == "generator"
                or len(contents) > MAX_FOLLOWED * (10 if len(path) == 1 else 1)
                or type(value) is set
            ):
                continue
            for key, held in enumerate(contents) if kind == "members" else contents.items():
                held_kind = type(held)
                if held_kind is types.FunctionType and not held.__closure__:
                    continue
                if not (type(held_kind) is type and held_kind in _LEAVES) and not _is_transient(kind, key):
                    yield (*path, ("item" if kind == "members" else kind, key)), held

    def new_modules(self) -> list[str]:
        known = set(self._modules)
        return [
            name
            for name in list(sys.modules)
            if name.partition(".")[0] in self._packages and name not in known
        ]

    def changes(self) -> Iterator[Change]:
        for kind, path, value, old in self._copies:
            if self._is_a_cache(kind, value, old):
                continue
            try:
                new = _contents(kind, value)
            except RuntimeError:  # Another thread is changing it, so this statement is not.
                continue
            if kind == "generator":
                if new != old:
                    yield Change(kind, path, value, None)
            elif kind == "members":
                if len(new) != len(old) or not all(map(is_, new, old)):
                    yield Change(kind, path, value, old)
            elif (
                len(new) != len(old)
                or not all(map(is_, new.values(), old.values()))
                or not all(map(is_, new, old))
            ):
                for key in old | new:
                    before, after = old.get(key, ABSENT), new.get(key, ABSENT)
                    if before is not after and not _is_incidental(value, (kind, key), before, after):
                        yield Change("value", (*path, (kind, key)), value, before)


def _may_be_kept(value: Any, kinds: tuple[str, ...]) -> bool:
    if "members" in kinds:
        return (
            type(value) is list
            and 0 < len(value) < 8
            and all(type(each) in _NUMBERS_AND_TEXT for each in value)
        )
    is_the_kernels = str(type(value).__module__).partition(".")[0] in _KERNELS_PACKAGES
    return not (is_the_kernels or issubclass(type(value), _WEAK) or "generator" in kinds)


def _closure(path: Path, function: Any) -> Iterator[tuple[Path, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            if type(cell.cell_contents) in (dict, list, set) and not TRANSIENT.search(name):
                yield (*path, ("cell", name)), cell.cell_contents
        except ValueError:  # The cell is empty.
            continue


def _is_transient(kind: str, key: Any) -> bool:
    return kind == "field" and (type(key) is not str or bool(TRANSIENT.search(key)))


def _is_incidental(owner: Any, step: Step, before: Any, after: Any) -> bool:
    """Whether a change comes of a lazy import or a cache. A cache's size or folder is a setting, though."""
    kind, key = step
    if kind != "field":
        return False
    if type(key) is not str or (
        TRANSIENT.search(key) and not (type(after) in (int, str) and _SIZES.search(key))
    ):
        return True
    if isinstance(owner, types.ModuleType):
        return isinstance(after, types.ModuleType) or (before is ABSENT and callable(after))
    is_cached_property = "cached" in type(getattr(type(owner), key, None)).__name__.lower()
    return before is ABSENT and is_cached_property
