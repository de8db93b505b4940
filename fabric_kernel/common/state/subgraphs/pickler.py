"""Decides once for each type whether its instances go inside a subgraph's pickle, and how."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import enum
import operator
import pickle
import sys
import types
from collections.abc import Callable, Container
from itertools import chain
from typing import Any

from fabric_kernel.common.state import unnoticed
from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds import arrays, instances, omissions, recipe_for, reducers_for, set_order
from fabric_kernel.common.state.kinds.containers import fill
from fabric_kernel.common.state.kinds.layouts import OTHER_HOOKS, Layout, class_attribute, layout_of, names_of
from fabric_kernel.common.state.recipes import (
    ATOMS,
    VALUES,
    Items,
    Recipe,
    builders,
    kind_name,
    optional,
    pure_reducers,
)
from fabric_kernel.common.state.storage import OWN_CHUNK, PROTOCOL, Inline, Stored, as_constant, seed_memo
from fabric_kernel.common.state.subgraphs.memo import Memo
from fabric_kernel.common.state.subgraphs.unpacking import builder_named, refill, take_steps

# A larger value gets chunks of its own, so that a change beside it does not store it again.
MAX_VALUE_BYTES = 8 << 20
FEW_OUTSIDE = 1000
# A place in the memo that is kept for `numpy.nan`.
NAN_NUMBER = 3
USED_BY_PICKLE = OTHER_HOOKS | {"__iter__", "__setitem__", "append", "extend", "items"}
PICKLED_RIGHT = (
    set_order.Arranged,
    collections.OrderedDict,
    collections.defaultdict,
    collections.deque,
)

Way = Callable[[Any], Any] | None
"""Gives an instance's reduction. None leaves that to pickle."""


class Unsuited(Exception):
    """The objects must be followed one by one."""


class Parts(list[bytes]):
    size = 0
    is_a_question = False

    def write(self, data: Any) -> None:
        if (size := memoryview(data).nbytes) > MAX_VALUE_BYTES:
            raise Unsuited
        self.append(bytes(data))
        self.size += size
        if self.is_a_question:  # Its answer fits in one part.
            raise Unsuited


class Pickler(pickle.Pickler):
    """`containers` and the objects whose ids are `written` stay outside."""

    def __init__(self, saving: Saving, parts: Parts, written: Container[int], containers: list[Any]) -> None:
        super().__init__(parts, PROTOCOL)
        self._saving, self._parts, self._written = saving, parts, written
        self._constants = set(saving.fixtures)
        self._ways: dict[int, Way] = {}
        self.outside = [Recipe(arrays.small_array_maker), Recipe(set_order.set_arranger), None, *containers]
        self.seeded = len(self.outside)
        seeds = [self.outside, arrays.small_array, set_order.arrange_all, object(), *containers]
        seed_memo(self, seeds)
        self._not_inside = list(map(id, seeds))
        self.hashed_kinds: set[type] = set()
        """Those whose hash may read their attributes."""
        self.has_hooks = False

    def add(self, value: Any) -> Memo:
        try:
            self.dump(value)
        finally:
            self._ways.clear()  # They refer to this pickler, which would keep the objects past the save.
        return Memo(self, self._not_inside)

    def mention(self, objects: tuple[Any, ...]) -> bytes:
        """The start of a pickle of these, which refers to those that were written, and changes no memo."""
        self.fast = self._parts.is_a_question = True
        self._parts.clear()
        with contextlib.suppress(Unsuited, ValueError, RecursionError):  # The last two are for cycles.
            self.dump(objects)
        return b"".join(self._parts)

    def reducer_override(self, value: Any) -> Any:
        if self.fast:
            raise Unsuited
        try:
            way = self._ways[id(type(value))]
        except KeyError:
            way = self._ways[id(type(value))] = self._way_of(value)
        if (identity := id(value)) in self._written or identity in self._constants:
            return self._leave_outside(value)
        return way(value) if way else NotImplemented

    def _way_of(self, value: Any) -> Way:
        saving, kind = self._saving, type(value)
        if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
            return self._definition
        if kind in ATOMS or kind in PICKLED_RIGHT or kind_name(kind) in VALUES:
            return None
        if kind is collections.Counter:  # Its own pickling drops attributes.
            return lambda counter: self._by_recipe(counter) if counter.__dict__ else NotImplemented
        if kind is Recipe:
            return self._reduction_of
        if kind is Inline or kind is Stored:
            return lambda data: (kind.__base__, (as_constant(data),))
        if kind_name(kind) == "fractions.Fraction":
            return lambda fraction: (kind, (fraction.numerator, fraction.denominator))
        if kind_name(kind) == "pathlib.PosixPath":
            return lambda path: (kind, (str(path),))
        if kind_name(kind) == "numpy.ndarray":
            return self._array
        reducers = reducers_for(saving, kind)
        if kind is object or issubclass(kind, enum.Enum) or not pure_reducers.issuperset(reducers):
            return self._leave_outside
        if unnoticed.is_required.get():
            unnoticed.refuse_own_hooks(saving, value)
        if (hashing := class_attribute(kind, "__hash__")) is not None and hashing is not object.__hash__:
            self.hashed_kinds.add(kind)
        self._constants.update(instances.constants_of(saving, kind))
        if reducers or kind in copyreg.dispatch_table:
            way: Way = self._by_recipe
        elif (layout := layout_of(saving, kind)).base:
            way = self._by_layout(kind, layout)
        else:
            way, self.has_hooks = self._by_own_hooks(kind), True
        is_array = any(kind_name(base) == "numpy.ndarray" for base in kind.__mro__)
        measure = operator.attrgetter("nbytes") if is_array else _bytes_in
        return self._if_small(way, measure) if way and measure(value) is not None else way

    def _by_layout(self, kind: type, layout: Layout) -> Way:
        base, attributes_of = layout.base, object.__getattribute__
        is_plain = layout.is_ordinary or (
            base in (list, dict) and not layout.slots and names_of(kind).isdisjoint(USED_BY_PICKLE)
        )
        if layout.is_standard or base in set_order.SETS or (layout.slots and not is_plain):
            return self._by_recipe
        if is_plain and not kind.__dictoffset__:
            return None
        if is_plain:
            # Pickle would give each of those that share one `__dict__` its own.
            count, unshared = sys.getrefcount, instances.UNSHARED
            return lambda value: (
                self._by_recipe(value) if count(value.__dict__) > unshared else NotImplemented
            )
        is_value, empty = base not in (object, list, dict), (kind, base)
        items_of: Any = {list: list.copy, dict: lambda mapping: dict(dict.items(mapping))}.get(base)

        def reduce(value: Any) -> Any:
            arguments = (*empty, *base.__getnewargs__(value)) if is_value else empty
            attributes = attributes_of(value, "__dict__") if kind.__dictoffset__ else None
            return (
                instances.new_instance,
                arguments,
                (attributes, items_of and items_of(value)),
                None,
                None,
                refill,
            )

        return reduce

    def _by_own_hooks(self, kind: type) -> Way:
        if not instances.pickle_does_alike(self._saving, kind):
            return self._by_recipe
        is_careless = instances.may_drop_attributes(kind)
        is_doubted = not omissions.is_trusted(self._saving, kind)

        def reduce(value: Any) -> Any:
            reduction = instances.harmless_reduction(value) if is_careless else value.__reduce_ex__(PROTOCOL)
            if is_doubted and omissions.left_out(value, reduction):
                return self._by_recipe(value)
            return reduction if type(reduction) is tuple else self._leave_outside(value)

        return reduce

    def _by_recipe(self, value: Any) -> Any:
        return self._reduction_of(recipe_for(self._saving, value))

    def _reduction_of(self, recipe: Recipe) -> Any:
        if recipe.build is optional:
            return self._leave_outside(recipe)
        if not recipe.steps:
            return recipe.build, recipe.arguments
        steps = [
            (fill, step.how, *chain(*step.columns)) if type(step) is Items else step for step in recipe.steps
        ]
        return recipe.build, recipe.arguments, steps, None, None, take_steps

    def _if_small(self, way: Callable[[Any], Any], measure: Callable[[Any], int | None]) -> Way:
        return lambda value: way(value) if (measure(value) or 0) < OWN_CHUNK else self._leave_outside(value)

    def _array(self, values: Any) -> Any:
        if values.nbytes >= OWN_CHUNK:
            return self._leave_outside(values)
        arguments = arrays.small_array_arguments(self._saving, values)
        return (arrays.small_array, arguments) if arguments else self._by_recipe(values)

    def _definition(self, value: Any) -> Any:
        if value is operator.getitem:
            self._not_inside.append(id(value))
            return NotImplemented
        if type(value) is types.FunctionType and builders.get(value.__name__) is value:
            return self._leave_outside(value, Recipe(builder_named, value.__name__))
        return self._leave_outside(value)

    def _leave_outside(self, value: Any, stand_in: Recipe | None = None) -> Any:
        if len(self.outside) > self.seeded + FEW_OUTSIDE + self._parts.size // 100:
            raise Unsuited
        self.outside.append(stand_in or value)
        self._not_inside.append(id(value))
        return operator.getitem, (self.outside, len(self.outside) - 1)


def _bytes_in(value: Any) -> int | None:
    """The size of a buffer."""
    with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(value) as view:
        return view.nbytes
    return None
