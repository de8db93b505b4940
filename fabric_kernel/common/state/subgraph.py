"""All that one object leads to, as a single run of the C pickler.

Segments (`bulk`) suit long containers of separate items. Where small objects are nested deeply or refer to
each other, as in a tree or a graph, following them one by one is ten times slower than this. The pickler's
memo says afterwards which objects are inside, so other variables still share them.
"""

from __future__ import annotations

import collections
import copyreg
import enum
import gc
import operator
import pickle
import struct
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

from fabric_kernel.common.state import bulk
from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds import (
    arrays,
    instances,
    is_ordinary,
    omissions,
    reducers_for,
    references,
    set_order,
)
from fabric_kernel.common.state.kinds.layouts import (
    OTHER_HOOKS,
    PICKLE_HOOKS,
    is_written_in_python,
    native_base,
)
from fabric_kernel.common.state.pickle_memo import Memo, ids_in_both, memo_of, objects_in
from fabric_kernel.common.state.recipes import ATOMS, Recipe, Unmovable, builder, kind_name, reducer
from fabric_kernel.common.state.storage import OWN_CHUNK, PROTOCOL, Data, Store, Stream

# With fewer objects inside, or fewer than this many for each one outside, nothing is gained.
MIN_OBJECTS = 200
MIN_INSIDE_PER_OUTSIDE = 4
MAX_KNOWN_CONTAINERS = 256
# Before Python 3.12, a higher recursion limit would let the pickler overflow the C stack.
SAFE_RECURSION_LIMIT = 10_000
MAPPINGS = (collections.Counter, collections.OrderedDict, collections.defaultdict)
NAN_IN_PICKLE = pickle.BINFLOAT + struct.pack(">d", float("nan"))
SETS_IN_PICKLE = (pickle.EMPTY_SET + pickle.MEMOIZE + pickle.MARK, pickle.FROZENSET + pickle.MEMOIZE)

Known = Sequence[Mapping[int, Any]]
"""Tables whose keys are the ids of objects that are written elsewhere."""


class _Unsuited(Exception):
    """The objects must be followed one by one."""


class Subgraph:
    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.size = 0
        self.outside: list[Any] = []
        """What the pickle refers to, and the writer must write first."""
        self.seeded = 0
        """How many of `outside` the pickler's memo began with."""
        self.inside: Memo = {}

    def write(self, data: bytes) -> None:
        self.parts.append(data)
        self.size += len(data)

    def store(self, store: Store) -> Data:
        stream = Stream(store)
        for part in self.parts:
            stream.write(part)
        self.parts.clear()
        return stream.finish()

    def recipe_for(self, value: Any) -> Recipe:
        return Recipe(subgraph_member, self, self.inside[id(value)][0])


@reducer("fabric_kernel.Subgraph")
def _subgraph(saving: Saving, subgraph: Subgraph) -> Recipe:
    raise Unmovable("part of another variable")


class _Pickler(pickle.Pickler):
    """Decides once for each type whether its instances go inside the pickle, and how."""

    def __init__(self, saving: Saving, subgraph: Subgraph, known: Known, containers: list[Any]) -> None:
        super().__init__(subgraph, PROTOCOL)
        self._saving, self._subgraph, self._written = saving, subgraph, known[0]
        self._ways: dict[int, Callable[[Any], Any] | None] = {}
        self.not_inside: list[int] = []
        subgraph.outside += [Recipe(arrays.small_array_maker), Recipe(set_order.set_arranger), *containers]
        subgraph.seeded = len(subgraph.outside)
        seeds = [subgraph.outside, arrays.small_array, set_order.arrange_all, *containers]
        self.memo = {id(seed): (number, seed) for number, seed in enumerate(seeds)}
        self.not_inside += map(id, seeds)

    def reducer_override(self, value: Any) -> Any:
        try:
            way = self._ways[id(type(value))]
        except KeyError:
            way = self._ways[id(type(value))] = self._way_of(value)
        if id(value) in self._written:
            return self._leave_outside(value)
        return way(value) if way else NotImplemented

    def _way_of(self, value: Any) -> Callable[[Any], Any] | None:
        saving, kind = self._saving, type(value)
        if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
            return self._by_name
        if (
            kind is set_order.Arranged
            or kind_name(kind) in bulk.VALUES
            or kind in MAPPINGS
            or kind is collections.deque
        ):
            return None
        if kind_name(kind) == "fractions.Fraction":
            return lambda fraction: (kind, (fraction.numerator, fraction.denominator))
        if kind_name(kind) == "pathlib.PosixPath":
            return lambda path: (kind, (str(path),))
        if kind_name(kind) == "numpy.ndarray":
            return self._array
        # In a cycle, pickle would hash such a key before it has its attributes.
        is_hashed_by_state = isinstance(kind.__hash__, types.FunctionType) and not issubclass(kind, enum.Enum)
        if is_ordinary(saving, kind) and not is_hashed_by_state:
            return (
                self._unless_constant(kind, lambda value: NotImplemented)
                if not references.is_the_users(saving, kind)
                else None
            )
        if references.is_the_users(saving, kind) and not issubclass(kind, enum.Enum):
            if not _is_a_record(saving, kind):
                raise _Unsuited  # Its own loading code may fail, which must cost no other object.
            return _if_flat if is_hashed_by_state else None
        is_plain_python = all(map(is_written_in_python, kind.__mro__[:-1])) and kind is not object
        if (
            not (is_plain_python or _has_only_state_hooks(kind))
            or reducers_for(saving, kind)
            or kind in copyreg.dispatch_table
            or not references.name_of(kind)
            or omissions.is_configured(saving, kind)
            or omissions.left_out(value, instances.harmless_reduction(value))
        ):
            return self._leave_outside
        return self._unless_constant(
            kind, self._if_made_whole if is_hashed_by_state else instances.harmless_reduction
        )

    def _if_made_whole(self, value: Any) -> Any:
        """An object that its constructor finishes, such as a SymPy expression, can be hashed at once."""
        reduction = instances.harmless_reduction(value)
        is_whole = type(reduction) is tuple and all(part is None for part in reduction[2:])
        return reduction if is_whole else self._leave_outside(value)

    def _unless_constant(self, kind: type, way: Callable[[Any], Any]) -> Callable[[Any], Any]:
        constants = instances.constants_of(self._saving, kind).keys() | self._saving.fixtures.keys()
        return lambda value: self._leave_outside(value) if id(value) in constants else way(value)

    def _by_name(self, value: Any) -> Any:
        if value is operator.getitem:
            self.not_inside.append(id(value))
            return NotImplemented
        return self._leave_outside(value)

    def _array(self, values: Any) -> Any:
        if values.nbytes < OWN_CHUNK and (arguments := arrays.small_array_arguments(self._saving, values)):
            return arrays.small_array, arguments
        return self._leave_outside(values)

    def _leave_outside(self, value: Any) -> Any:
        outside = self._subgraph.outside
        if len(outside) > 5 * MIN_OBJECTS + self._subgraph.size // 100:
            raise _Unsuited
        outside.append(value)
        self.not_inside.append(id(value))
        return operator.getitem, (outside, len(outside) - 1)


def _has_only_state_hooks(kind: type) -> bool:
    """Whether a compiled class, such as an XML element, is made empty and then given its state."""
    hooks = PICKLE_HOOKS & vars(kind).keys()
    is_simple = kind.__base__ is object and "__hash__" not in vars(kind)
    return is_simple and hooks == {"__getstate__", "__setstate__"}


def _is_a_record(saving: Saving, kind: type) -> bool:
    """Whether the user's class has no ways to be pickled but those of a dataclass or a pydantic model."""
    hooks = [
        hook
        for base in kind.__mro__[:-1]
        for name, hook in vars(base).items()
        if name in PICKLE_HOOKS or name in OTHER_HOOKS
    ]
    homes = {getattr(hook, "__module__", None) for hook in hooks}
    is_known = homes <= {"dataclasses", "pydantic.main"} and (homes or is_ordinary(saving, kind))
    is_registered = reducers_for(saving, kind) or kind in copyreg.dispatch_table
    return bool(is_known) and not is_registered and native_base(kind) is object


def _if_flat(value: Any) -> Any:
    """An object that holds only constants is in no cycle, so it is whole by the time that it is hashed."""
    for part in gc.get_referents(value):
        is_flat = type(part) in ATOMS or (type(part) is dict and ATOMS.issuperset(map(type, part.values())))
        if not is_flat and part is not type(value):
            raise _Unsuited
    return NotImplemented


def has_identity(value: Any) -> bool:
    """Whether a copy could be told from the object itself."""
    if type(value) is tuple:
        return not ATOMS.issuperset(map(type, value))
    return type(value) not in ATOMS and kind_name(type(value)) not in bulk.VALUES


def _pickle(saving: Saving, root: Any, known: Known, containers: list[Any], subgraph: Subgraph) -> list[Any]:
    """Fills `subgraph`. Returns the objects that it took in though they are written elsewhere."""
    pickler = _Pickler(saving, subgraph, known, containers)
    pickler.dump(root)
    inside = subgraph.inside = memo_of(pickler, pickler.not_inside)
    if "numpy" in sys.modules and any(NAN_IN_PICKLE in part for part in subgraph.parts):
        raise _Unsuited  # `numpy.nan` would lose its identity.
    may_have_sets = any(mark in part for part in subgraph.parts for mark in SETS_IN_PICKLE)
    held = objects_in(inside) if may_have_sets else []
    held = [] if set_order.SETS.isdisjoint(map(type, held)) else held
    is_set = map(set_order.SETS.__contains__, map(type, held))
    sets = [each for each in compress(held, is_set) if id(each) in inside]
    pickler.dump(set_order.Arranged(None, sets))
    shared = dict(inside[identity] for table in known for identity in ids_in_both(inside, table))
    return [value for _, value in sorted(shared.items()) if has_identity(value)]


def pack(saving: Saving, root: Any, known: Known) -> tuple[Subgraph | None, int]:
    """The subgraph, or None if it would gain nothing; and the bytes that were pickled to find out."""
    subgraph = Subgraph()
    if sys.version_info < (3, 12) and sys.getrecursionlimit() > SAFE_RECURSION_LIMIT:
        return None, 0
    try:
        shared = _pickle(saving, root, known, [], subgraph)
        if 0 < len(shared) <= MAX_KNOWN_CONTAINERS:
            # Built-in containers pass no hook, so only a second run can leave them out.
            shared = _pickle(saving, root, known, shared, subgraph := Subgraph())
        if shared:
            raise _Unsuited
    except Exception:
        # The writer meets the same object again, and then names it if it can't be saved.
        return None, subgraph.size
    least = max(MIN_OBJECTS, MIN_INSIDE_PER_OUTSIDE * len(subgraph.outside))
    return subgraph if id(root) in subgraph.inside and len(subgraph.inside) >= least else None, subgraph.size


class _Unpacked:
    def __init__(self, unpickler: Any, root_number: int) -> None:
        self._unpickler = unpickler
        self._members = {root_number: unpickler.load()}
        unpickler.load()  # It puts sets in their order.

    def member(self, number: int) -> Any:
        if number not in self._members:
            self._members = self._unpickler.memo.copy()
        return self._members[number]


@builder
def unpack_subgraph(loading: Loading, *outside_and_more: Any) -> _Unpacked:
    *outside, seeded, root_number, data = outside_and_more
    return _Unpacked(loading.fetcher.unpickler(data, [outside, *outside[:seeded]]), root_number)


@builder
def subgraph_member(unpacked: _Unpacked, number: int) -> Any:
    return unpacked.member(number)
