"""What reducers and builders may use during one save or one load."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from fabric_kernel.common.state.session import Session
from fabric_kernel.common.state.storage import Fetcher, StorageFailure, Store

MANY_NEW_OBJECTS = 50_000


class Context:
    def __init__(self, session: Session) -> None:
        self.session, self.shell = session, session.shell
        self.variable = ""
        self._notices: dict[str, dict[str, None]] = {}

    def notice(self, text: str) -> None:
        """Tells the user `text` once, with the variables that it is about."""
        self._notices.setdefault(text, {})[self.variable] = None

    def notices(self) -> list[str]:
        lines = []
        for text, subjects in self._notices.items():
            names = [name for name in subjects if name.isidentifier()]
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            lines.append(f"{', '.join(names[:5])}{more}: {text}" if names else text[0].upper() + text[1:])
        return lines


class Saving(Context):
    def __init__(self, session: Session, store: Store, variables: dict[str, Any], whole: bool) -> None:
        super().__init__(session)
        self.store, self.variables, self.whole = store, variables, whole
        self.facts = session.facts()
        self.variable_ids = set(map(id, variables.values()))
        self.modules: set[str] = set()
        # The ids of the classes that earlier records carried whole.
        self.definitions: set[int] = set()
        self.secrets: list[str] = []
        # The name of one that is in the user's code, and so may be changing variables.
        self.running_thread: str | None = None
        # Recipes for the objects that every process has its own of, by id.
        self.fixtures: dict[int, Any] = {}
        # What reducers work out once per save, each under keys of its own.
        self.memo: dict[Any, Any] = {}

    def redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text


class Loading(Context):
    def __init__(self, session: Session, fetcher: Fetcher, replace: bool, homes: dict[str, str]) -> None:
        super().__init__(session)
        self.fetcher, self.replace, self.homes = fetcher, replace, homes
        self.memo: dict[Any, Any] = {}
        self.is_from_other_python = False
        self.postponed: list[Callable[[], object]] = []

    def later(self, finish: Callable[[], object]) -> None:
        """Runs `finish` once the variable's objects are all filled. If it fails, the object at hand has."""
        self.postponed.append(finish)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Pauses the garbage collector, which would find nothing, and unwraps the store's errors."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    except StorageFailure as failure:
        raise failure.error from None
    finally:
        if collecting:
            gc.enable()


def count_all_as_old(session: Session) -> None:
    """Spares the collector two passes over what a load has made, which would find it all alive."""
    if gc.get_count()[0] > MANY_NEW_OBJECTS:
        gc.freeze()
        gc.unfreeze()
        session.owes_a_collection = True


def collect_if_owed(session: Session) -> None:
    """The collector has not counted those objects, and would let the cycles of many loads pile up."""
    if session.owes_a_collection:
        session.owes_a_collection = False
        gc.collect()


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Ignores warnings. Unlike `catch_warnings`, it neither repeats old ones nor undoes new filters."""
    anywhere: Any = ("ignore", None, Warning, None, 0)
    filters: Any = warnings.filters
    try:
        filters.insert(0, anywhere)
        yield
    finally:
        filters[:] = [entry for entry in filters if entry is not anywhere]
