"""Loads a subgraph. If an object in it fails, that costs the objects that hold it, and no others."""

from __future__ import annotations

import array
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from fabric_kernel.common.state.context import Loading
from fabric_kernel.common.state.recipes import (
    ATOMS,
    Failed,
    Unmovable,
    bound_builder,
    builder,
    spread,
    takes_failures,
)
from fabric_kernel.common.state.storage import STOPS, Data, Many, RebasingUnpickler
from fabric_kernel.common.state.subgraphs.opcodes import references_to


class _Unpacked:
    def __init__(self, unpickler: Any, root_number: int) -> None:
        self._unpickler = unpickler
        self._root = {root_number: unpickler.load()}
        unpickler.load()  # It puts sets in their order.
        self.failed: dict[int, str] = {}

    def members(self, numbers: Sequence[int]) -> Many:
        is_root = all(map(self._root.__contains__, numbers))
        found = Many(map(self._root.get, numbers) if is_root else self._read_memo(numbers))
        for reason in filter(None, map(self.failed.get, map(id, found if self.failed else ()))):
            raise Unmovable(reason)
        return found

    def _read_memo(self, numbers: Sequence[int]) -> Any:
        """Through one more pickle, since the memo would take far longer to copy."""
        file = self._unpickler.file
        file.seek(0)
        file.truncate()
        file.write(references_to(numbers))
        file.seek(0)
        return self._unpickler.load()


@takes_failures
@builder
def unpack_subgraph(loading: Loading, *outside_and_more: Any) -> _Unpacked:
    *outside, seeded, root_number, data = outside_and_more
    seeds, postponed = [outside, *outside[:seeded]], len(loading.postponed)
    if Failed not in map(type, outside):
        unpickler = loading.fetcher.unpickler(data, seeds)
        try:
            return _Unpacked(unpickler, root_number)
        except STOPS:
            raise
        except BaseException:
            del loading.postponed[postponed:]
            loading.memo["abandoned", id(unpickler)] = unpickler  # Builders have noted its objects by id.
    salvager = loading.fetcher.unpickler(data, seeds, _Salvager)
    unpacked = _Unpacked(salvager, root_number)
    unpacked.failed = salvager.all_failed()
    return unpacked


@builder
def subgraph_member(unpacked: _Unpacked, number: int) -> Any:
    return unpacked.members([number])[0]


@builder
def subgraph_members(loading: Loading, unpacked: _Unpacked, numbers: Data) -> Many:
    return unpacked.members(array.array("I", loading.fetcher.read(numbers)))


@builder
def builder_named(loading: Loading, name: str) -> Callable[..., Any]:
    return bound_builder(loading, name)


@builder
def take_steps(target: Any, steps: list[Sequence[Any]]) -> None:
    for step, *arguments in steps:
        step(target, *arguments)


@builder
def refill(target: Any, state: tuple[Any, Any]) -> None:
    """Gives an instance its `__dict__` and its items, past any methods of its class."""
    attributes, items = state
    if attributes is not None:
        object.__setattr__(target, "__dict__", attributes)
    if items:
        (list.extend if type(items) is list else dict.update)(target, items)


# The opcodes that make an object and those that fill one, by the operands that they take. 0 is all to a mark.
_MAKING = {
    "REDUCE": 2,
    "NEWOBJ": 2,
    "NEWOBJ_EX": 3,
    "TUPLE1": 1,
    "TUPLE2": 2,
    "TUPLE3": 3,
    "TUPLE": 0,
    "FROZENSET": 0,
}
_FILLING = {"BUILD": 1, "APPEND": 1, "SETITEM": 2, "APPENDS": 0, "SETITEMS": 0, "ADDITEMS": 0}


def _guarded(name: str, count: int) -> Callable[[Any], None]:
    load: Any = RebasingUnpickler.dispatch[getattr(pickle, name)[0]]

    def guarded(salvager: Any) -> None:
        stack = salvager.stack if count else salvager.metastack[-1]
        operands, height = salvager.stack[-count:], len(stack) - count
        reason = next(filter(None, map(salvager.failure_of, operands)), None)
        if not reason and name in _FILLING:
            reason = salvager.failure_of(stack[height - 1])
        try:
            if not reason:
                load(salvager)
        except STOPS:
            raise
        except BaseException as error:
            reason = Failed.by(error).reason
        if reason:
            if salvager.stack is not stack:
                salvager.pop_mark()
            stack[height:] = [Failed(reason)] if name in _MAKING else []
        salvager.note(stack[-1], operands, reason)
        salvager.last_call = operands if name == "REDUCE" else None

    return guarded


class _Salvager(RebasingUnpickler):
    """Goes on past a failure, and notes which object holds which."""

    stack: list[Any]

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self._failed: dict[int, str] = {}
        self._holdings: list[tuple[Any, Any]] = []
        self.last_call: list[Any] | None = None

    def failure_of(self, value: Any) -> str | None:
        return value.reason if type(value) is Failed else self._failed.get(id(value))

    def note(self, holder: Any, held: Sequence[Any], reason: str | None) -> None:
        if type(holder) not in ATOMS:
            self._holdings.append((holder, held))
            if reason:
                self._failed[id(holder)] = reason

    def all_failed(self) -> dict[int, str]:
        """In a cycle, an object can take hold of one that fails afterwards."""
        edges = ((id(holder), id(part)) for holder, held in self._holdings for part in held)
        spread(self._failed, list(self._failed), edges)
        return self._failed

    def _drop(self: Any) -> None:
        """A call whose result is dropped was `setter(target, state)`."""
        match self.last_call:
            case [_, (target, state)]:
                self.note(target, [state], self.failure_of(self.stack[-1]))
        self.last_call = None
        RebasingUnpickler.dispatch[pickle.POP[0]](self)

    def _keep(self: Any) -> None:
        self.last_call = None
        RebasingUnpickler.dispatch[pickle.MEMOIZE[0]](self)

    dispatch = RebasingUnpickler.dispatch | {pickle.POP[0]: _drop, pickle.MEMOIZE[0]: _keep}
    dispatch |= {
        getattr(pickle, name)[0]: _guarded(name, count) for name, count in (_MAKING | _FILLING).items()
    }
