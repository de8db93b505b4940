"""Instances of any class, by pickle's protocol, without the constructors that it would run needlessly."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import operator
import re
import sys
import types
from collections.abc import Iterator
from itertools import chain
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds import omissions, references, versions
from fabric_kernel.common.state.kinds.containers import listed, pairs
from fabric_kernel.common.state.kinds.layouts import (
    PICKLE_HOOKS,
    VALUE_BASES,
    has_python_method,
    is_written_in_python,
    layout_of,
    names_of,
    native_base,
    standard_parent,
)
from fabric_kernel.common.state.kinds.sets import frozen_order_steps, set_steps
from fabric_kernel.common.state.recipes import (
    ATOMS,
    Items,
    Recipe,
    Unmovable,
    builder,
    call,
)
from fabric_kernel.common.state.storage import PROTOCOL


@builder
def new_instance(kind: Any, base: Any = object, *value: Any) -> Any:
    return base.__new__(kind, *value)


@builder
def new_as_parent(kind: Any, parent: Any, *arguments: Any) -> Any:
    made = parent.__new__(kind, *() if parent.__new__ is object.__new__ else arguments)
    if parent.__init__ is not object.__init__:
        parent.__init__(made, *arguments)
    return made


@builder
def new_by_protocol(kind: Any, keywords: dict[str, Any] | None, *arguments: Any) -> Any:
    if arguments or keywords:
        return kind.__new__(kind, *arguments, **keywords or {})
    with contextlib.suppress(TypeError):
        if type(made := kind.__new__(kind)) is kind:
            return made
    # Without the arguments that the class never told pickle, its `__new__` fails, or picks another class.
    return native_base(kind).__new__(kind)


@builder
def adopt_attributes(target: Any, attributes: dict[str, Any]) -> None:
    object.__setattr__(target, "__dict__", attributes)


@builder
def add_attributes(target: Any, *names_and_values: Any) -> None:
    attributes = object.__getattribute__(target, "__dict__")
    for name, value in zip(names_and_values[::2], names_and_values[1::2], strict=True):
        attributes[sys.intern(name) if type(name) is str else name] = value


@builder
def set_slot(target: Any, name: str, value: Any) -> None:
    kind = type(target)
    # The standard library's private slots come and go.
    if hasattr(kind, name) or kind.__module__.partition(".")[0] not in sys.stdlib_module_names:
        object.__setattr__(target, name, value)


@builder
def set_state(target: Any, state: Any) -> None:
    if hasattr(type(target), "__setstate__"):
        target.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if attributes:
        vars(target).update(attributes)
    for name, value in (slots or {}).items():
        setattr(target, name, value)


@builder
def set_state_with(target: Any, setter: Any, state: Any) -> None:
    setter(target, state)


def _references_to_attributes(value: Any) -> int:
    return sys.getrefcount(object.__getattribute__(value, "__dict__"))


UNSHARED = _references_to_attributes(types.SimpleNamespace())


def attribute_steps(saving: Saving, value: Any) -> list[Any]:
    """Steps that restore an object's `__dict__` and slots directly."""
    steps: list[Any] = []
    if type(value).__dictoffset__:
        is_shared = _references_to_attributes(value) > UNSHARED
        attributes = object.__getattribute__(value, "__dict__")
        if (is_shared or len(attributes) > 1000) and is_written_in_python(type(value)):
            steps.append((adopt_attributes, attributes))
        elif attributes:
            if has_python_method(type(value), "__hash__"):
                # A cycle may hash it before its other attributes are made.
                plain = [(name, held if type(held) in ATOMS else None) for name, held in attributes.items()]
                steps.append((add_attributes, *chain.from_iterable(plain)))
            steps.append((add_attributes, *chain.from_iterable(list(attributes.items()))))
    for name, slot in layout_of(saving, type(value)).slots:
        try:
            steps.append((set_slot, name, slot.__get__(value)))
        except AttributeError:
            continue
    return steps


def _by_layout(saving: Saving, value: Any, base: Any) -> Recipe:
    kind, steps = type(value), attribute_steps(saving, value)
    if layout_of(saving, kind).is_standard:
        steps.append((versions.add_newer_attributes,))
    if base is object:
        return Recipe(new_instance, kind, steps=steps)
    if base is frozenset:
        steps += frozen_order_steps(saving, value)
        return Recipe(new_instance, kind, base, frozenset(value), steps=steps)
    if base in VALUE_BASES:
        return Recipe(new_instance, kind, base, *base.__getnewargs__(value), steps=steps)
    if base is list:
        steps.append(Items("list", listed(list.__iter__(value)), copied=True))
    elif base is dict:
        steps.append(pairs("dict", value))
    else:
        steps += set_steps(saving, value)
    return Recipe(new_instance, kind, base, steps=steps)


_MARKER = re.compile("sentinel|marker|missing|unset", re.IGNORECASE)


def constants_of(saving: Saving, kind: type) -> dict[int, tuple[str, ...]]:
    """By id, the instances that a library keeps of its class: a module, a name, and perhaps a key."""
    key = ("constants", id(kind))
    if key not in saving.memo:
        module = kind.__module__
        home = sys.modules[module] if references.is_importable(module) else None
        is_library = home is not None and not references.is_local_module(saving, home)
        found = dict(_markers_in_dicts(kind)) if is_library and _MARKER.search(kind.__name__) else {}
        for name, held in list(vars(home).items()) if is_library else ():
            if type(held) is kind and not saving.session.has_configured(module, name):
                found[id(held)] = module, name
        saving.memo[key] = found
    return saving.memo[key]


def _markers_in_dicts(kind: type) -> Iterator[tuple[int, tuple[str, ...]]]:
    package = kind.__module__.partition(".")[0]
    for module in [name for name in list(sys.modules) if name.partition(".")[0] == package]:
        for name, held in list(getattr(sys.modules[module], "__dict__", {}).items()):
            for entry, marker in list(held.items()) if type(held) is dict else ():
                if type(entry) is str and type(marker) is kind:
                    yield id(marker), (module, name, entry)


def _constant_name(saving: Saving, value: Any) -> Recipe | None:
    """Libraries compare their markers, such as `dataclasses.MISSING`, by identity."""
    kind = type(value)
    if kind is object:
        found = references.search_modules(saving, value)
        return found and references.by_name(saving, *found)
    module, name, *keys = constants_of(saving, kind).get(id(value), ("", ""))
    if keys:
        return Recipe(call, operator.getitem, references.by_name(saving, module, name), *keys)
    if name and (name.isupper() or kind.__module__ == "typing" or not getattr(value, "__dict__", None)):
        return references.by_name(saving, kind.__module__, name)
    return None


def reduce_instance(saving: Saving, value: Any) -> Recipe:
    kind = type(value)
    if _needs_only_its_reduction(saving, kind):
        with contextlib.suppress(NotImplementedError):
            return from_reduction(saving, value, value.__reduce_ex__(PROTOCOL))
    base = layout_of(saving, kind).base
    if base and (constant := _constant_name(saving, value)):
        return constant
    if type(kind).__hash__ is not None and (registered := copyreg.dispatch_table.get(kind)):
        return from_reduction(saving, value, registered(value))
    if base:
        return _by_layout(saving, value, base)
    if _belongs_to_a_variable(saving, kind):
        return _by_layout(saving, value, object)
    try:
        reduction, checks = omissions.guard(saving, value, harmless_reduction(value))
    except NotImplementedError:
        # The library has not written its pickling yet. That is no sign of anything tied to the process.
        if not _is_all_python(kind) or kind.__module__.partition(".")[0] in (
            *sys.stdlib_module_names,
            "torch",
            "__main__",
        ):
            raise
        return _by_layout(saving, value, object)
    recipe = from_reduction(saving, value, reduction)
    recipe.steps += checks
    if parent := standard_parent(saving, kind):
        # The parent's reducer knows neither this class's constructor nor its attributes.
        if recipe.build is call and recipe.arguments[0] is kind:
            recipe = Recipe(new_as_parent, kind, parent, *recipe.arguments[1:], steps=recipe.steps)
        if attributes := getattr(value, "__dict__", None):
            recipe.steps.append((add_attributes, *chain.from_iterable(list(attributes.items()))))
    return recipe


def _needs_only_its_reduction(saving: Saving, kind: type) -> bool:
    """Asked once, and not for each of the thousands of parts that small frames have."""
    key = ("only its reduction", id(kind))
    if key not in saving.memo:
        saving.memo[key] = not (
            layout_of(saving, kind).base
            or not omissions.is_trusted(saving, kind)
            or type(kind).__hash__ is None
            or kind in copyreg.dispatch_table
            or _belongs_to_a_variable(saving, kind)
            or may_drop_attributes(kind)
            or standard_parent(saving, kind)
        )
    return saving.memo[key]


def _is_all_python(kind: type) -> bool:
    return all(map(is_written_in_python, kind.__mro__[:-1]))


def _belongs_to_a_variable(saving: Saving, kind: type) -> bool:
    """Whether a library made this class for an object of the notebook's, as Pint does for each registry.

    Its own pickling can't name such a class, and so would bring the instance back in another.
    """
    key = ("belongs", id(kind))
    if key not in saving.memo:
        owners = (held for held in vars(kind).values() if id(held) in saving.variable_ids)
        saving.memo[key] = (
            any(
                type(held).__dictoffset__ and not isinstance(held, type | types.FunctionType)
                for held in owners
            )
            and not references.name_of(kind)
            and not references.is_the_users(saving, kind)
            and _is_all_python(kind)
        )
    return saving.memo[key]


def pickle_does_alike(saving: Saving, kind: type) -> bool:
    """Whether `reduce_instance` adds nothing to a class's own reductions, if those leave nothing out."""
    defined = names_of(kind)
    return not (
        ("__new__" in defined and defined.isdisjoint(PICKLE_HOOKS - {"__getstate__", "__setstate__"}))
        or (defined & {"__getattr__", "__getattribute__"} and "__setstate__" not in defined)
        or not defined.isdisjoint(("__class__", "extend"))
        or standard_parent(saving, kind) not in (None, object)
        or _belongs_to_a_variable(saving, kind)
        or (omissions.is_configured(saving, kind) and not omissions.is_trusted(saving, kind))
    )


def may_drop_attributes(kind: type) -> bool:
    """A careless `__getstate__` drops attributes from the live object, where it meant to from a copy."""
    return bool(kind.__dictoffset__) and has_python_method(kind, "__getstate__")


def harmless_reduction(value: Any) -> Any:
    if not may_drop_attributes(type(value)):
        return value.__reduce_ex__(PROTOCOL)
    attributes = object.__getattribute__(value, "__dict__")
    before = dict(attributes)
    try:
        reduction = value.__reduce_ex__(PROTOCOL)
        if type(reduction) is tuple and len(reduction) > 2 and reduction[2] is attributes:
            reduction = (*reduction[:2], dict(attributes), *reduction[3:])
            attributes.update(before)
        return reduction
    finally:
        if type(value).__module__ == "__main__":
            attributes.update(before)


def from_reduction(saving: Saving, value: Any, reduction: Any) -> Recipe:
    """The recipe for what a `__reduce__` returned."""
    if isinstance(reduction, str):
        return _global(saving, value, reduction)
    if not isinstance(reduction, tuple) or not 2 <= len(reduction) <= 6 or not callable(reduction[0]):
        raise Unmovable(f"a {type(value).__name__} whose reducer did not return (function, arguments)")
    parts: list[Any] = [*reduction, None, None, None, None]
    function, arguments, state, items, entries, setter = parts[:6]
    steps: list[Any] = []
    is_container = isinstance(value, list | dict | collections.deque)
    if items is not None:
        # A deque's iterator has failed if a thread has changed it since.
        steps.append(
            Items("append", listed(value if type(value) is collections.deque else items), is_container)
        )
    if entries is not None:
        (entries,) = listed(entries)
        columns = [key for key, _ in entries], [held for _, held in entries]
        steps.append(Items("setitem", columns, is_container))
    if state is not None:
        steps.append((set_state_with, setter, state) if setter else (set_state, state))
    name = getattr(function, "__name__", "")
    if name == "__newobj__":
        return Recipe(new_by_protocol, arguments[0], None, *arguments[1:], steps=steps)
    if name == "__newobj_ex__":
        return Recipe(new_by_protocol, arguments[0], arguments[2], *arguments[1], steps=steps)
    return Recipe(call, function, *arguments, steps=steps)


def _global(saving: Saving, value: Any, name: str) -> Recipe:
    if found := references.name_of(value, name) or references.search_modules(saving, value, name):
        return references.by_name(saving, *found)
    if recipe := references.by_replaced_name(saving, value):
        return recipe
    if _is_all_python(type(value)):
        return _by_layout(saving, value, object)
    raise Unmovable(f"a {type(value).__name__} called {name}, which no module has")
