"""The language in which objects are described: a builder to call, its arguments, and steps to finish.

Builders are stored by name. Their names and arguments are part of the stored format: add, never change.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_ERROR_TEXT = 4000
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
NUMBERS = frozenset({bool, int, float})
CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
# Immutable, so identity doesn't matter, and pickled alike by every Python.
VALUES = frozenset(
    [f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta")]
    + [f"numpy.{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)]
    + [
        "builtins.range",
        "numpy.bool",
        "numpy.str_",
        "numpy.datetime64",
        "decimal.Decimal",
        "pandas.Timestamp",
        "uuid.UUID",
    ]
)

# An instruction is `(operation, count, detail)`. Anything else in a record is a constant to push.
MAKE = 0  # Pop `count` arguments, and push what the builder `detail` makes of them.
STEP = 1  # Pop `count` arguments, and call the builder `detail` with the top object and them.
LINK = 2  # Push the earlier object that entry `detail` of the record's links points to.
FAIL = 3  # Push an object that could not be saved, for the reason `detail`.
DROP = 4  # Pop `count` objects.
SPLIT = 5  # Take the last `detail` items off the list on top, and number them as objects for links.

builders: dict[str, Callable[..., Any]] = {}
reducers: dict[str, tuple[Callable[..., Any], bool]] = {}
pure_reducers: set[Callable[..., Any]] = set()
builders_that_take_failures: set[str] = set()


class Unmovable(Exception):
    """Says what an object is that can't be carried, as a noun: "a running thread"."""


class Failed:
    """Stands for an object that is missing."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    @classmethod
    def by(cls, error: BaseException) -> Failed:
        return cls(str(error) if isinstance(error, Unmovable) else f"it failed to load ({explain(error)})")


class Items(NamedTuple):
    """A step that fills a container. `columns` is its items, or its keys and its values."""

    how: str
    columns: tuple[Any, ...]
    copied: bool = False
    """Whether the columns are copies, each adding a reference to every item."""


class Recipe:
    """`build(*arguments)` makes the object. Then each step `(builder, *arguments)` is applied to it.

    Only steps may lead back to the object. A recipe can stand among arguments for what it makes.
    With `keeps_identity=False`, each variable gets its own, and so doesn't depend on another.
    """

    __slots__ = ("arguments", "build", "keeps_identity", "steps")

    def __init__(
        self,
        build: Callable[..., Any],
        *arguments: Any,
        steps: Iterable[Sequence[Any]] = (),
        keeps_identity: bool = True,
    ) -> None:
        self.build, self.arguments, self.steps = build, arguments, list(steps)
        self.keeps_identity = keeps_identity


def are_constants(items: Sequence[Any]) -> bool:
    """Whether these are all atoms or tuples of them, and so load and hash without running anyone's code."""
    while kinds := set(map(type, items)) - ATOMS:
        if kinds != {tuple}:
            return False
        items = gc.get_referents(*items)
    return True


def builder(function: Function) -> Function:
    """Registers `function` by its name. A first parameter called `loading` is supplied on load."""
    known = builders.get(function.__name__, function)
    assert known.__module__ == function.__module__, f"two builders are called {function.__name__}"
    builders[function.__name__] = function
    return function


def takes_failures(function: Function) -> Function:
    """Marks a builder that runs even if some of its arguments are `Failed`."""
    builders_that_take_failures.add(function.__name__)
    return function


def bound_builder(loading: Any, name: str) -> Callable[..., Any]:
    if name not in builders:
        raise Unmovable("it was saved by a newer Fabric; upgrade fabric-kernel to load it")
    build = builders[name]
    return functools.partial(build, loading) if build.__code__.co_varnames[:1] == ("loading",) else build


def reducer(*kinds: str, subclasses: bool = False, pure: bool = False) -> Callable[[Function], Function]:
    """Registers `function(saving, value) -> Recipe | None` for types given as `package.Class`.

    Types are named so that no library is imported. None leaves the value to the usual treatment.
    A `pure` reducer's recipes may be thrown away, and built in any order, so they can go in a subgraph.
    """

    def register(function: Function) -> Function:
        reducers.update(dict.fromkeys(kinds, (function, subclasses)))
        if pure:
            pure_reducers.add(function)
        return function

    return register


def kind_name(kind: type) -> str:
    return f"{str(getattr(kind, '__module__', '')).partition('.')[0]}.{kind.__name__}"


def explain(error: BaseException) -> str:
    """An error on one line, whole, with the file that it names."""
    try:
        text = " ".join(str(error).split())
    except Exception as unprintable:
        text = f"its message raised {type(unprintable).__name__}"
    if len(text) > MAX_ERROR_TEXT:
        text = f"{text[: MAX_ERROR_TEXT // 2]} … {text[-MAX_ERROR_TEXT // 2 :]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def spread(failed: dict[Any, str], seeds: Iterable[Any], edges: Iterable[tuple[Any, Any]]) -> None:
    """Marks as failed all that holds a failed object. An edge is `(holder, held)`."""
    holders: dict[Any, list[Any]] = {}
    for holder, held in edges:
        holders.setdefault(held, []).append(holder)
    pending = list(seeds)
    while pending:
        held = pending.pop()
        for holder in holders.pop(held, ()):
            failed.setdefault(holder, failed[held])
            pending.append(holder)


@builder
def call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@builder
def optional(value: Any) -> Any:
    """Gives None in place of a value that can't be carried, so that its holder still is."""
    return value


@builder
def attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name)


@builder
def set_attribute(owner: Any, name: str, value: Any) -> None:
    setattr(owner, name, value)


@builder
def call_method(owner: Any, name: str, *arguments: Any) -> Any:
    return getattr(owner, name)(*arguments)
