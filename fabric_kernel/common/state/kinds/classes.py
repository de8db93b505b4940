"""Classes that can't be imported: an empty one is made first, then filled, so that cycles resolve."""

from __future__ import annotations

import abc
import contextlib
import enum
import gc
import operator
import types
import typing
from collections.abc import Iterator
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds import declared_classes, generated, references
from fabric_kernel.common.state.kinds.containers import new_tuple
from fabric_kernel.common.state.kinds.functions import annotation_steps, is_from_notebook
from fabric_kernel.common.state.kinds.layouts import HEAP_TYPE, IMMUTABLE_TYPE, is_written_in_python
from fabric_kernel.common.state.recipes import Recipe, Unmovable, builder, call, kind_name, optional, reducer

MADE_BY_PYTHON = frozenset(
    [
        *(
            "__dict__",
            "__weakref__",
            "__module__",
            "__slots__",
            "__slotnames__",
            "__orig_bases__",
            "_abc_impl",
        ),
        *("__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__"),
        *("__classdictcell__", "__classcell__"),
        *("__firstlineno__", "__static_attributes__", "__protocol_attrs__", "__non_callable_proto_members__"),
    ]
)
METHOD_KINDS = (types.FunctionType, classmethod, staticmethod, property)


@contextlib.contextmanager
def _without_subclass_hooks(owners: list[type]) -> Iterator[None]:
    hooks = {owner: vars(owner)["__init_subclass__"] for owner in owners}
    try:
        for owner in hooks:
            type.__delattr__(owner, "__init_subclass__")
        yield
    finally:
        for owner, hook in hooks.items():
            type.__setattr__(owner, "__init_subclass__", hook)


@builder
def new_class(meta: Any, name: str, bases: tuple[type, ...], *names_and_values: Any) -> type:
    """The notebook's own metaclasses and `__init_subclass__` have had their say, and don't run again."""
    namespace = dict(zip(names_and_values[::2], names_and_values[1::2], strict=True))
    ancestors = dict.fromkeys(kind for base in bases for kind in base.__mro__[:-1])
    hooked = [kind for kind in ancestors if "__init_subclass__" in vars(kind) and kind.__flags__ & HEAP_TYPE]
    library_meta = next(
        kind for kind in meta.__mro__ if references.name_of(kind) or not is_written_in_python(kind)
    )
    plain_meta: Any = abc.ABCMeta if issubclass(meta, abc.ABCMeta) else type
    if not generated.is_model(bases):
        # A library may keep a register of its subclasses. It may also refuse, with any error, one that is
        # still empty, which is then made without its hooks.
        own = [kind for kind in hooked if not references.name_of(kind)]
        with contextlib.suppress(Exception), _without_subclass_hooks(own):
            made = library_meta.__new__(meta, name, bases, dict(namespace))
            library_meta.__init__(made, name, bases, dict(namespace))
            return made
    with _without_subclass_hooks(hooked):
        return plain_meta.__new__(meta, name, bases, namespace)


@builder
def set_member(kind: type, name: str, value: Any) -> None:
    # A metaclass written in C, such as that of ctypes, has work to do. One in Python has done its work.
    native = next(meta for meta in type(kind).__mro__ if not is_written_in_python(meta))
    native.__setattr__(kind, name, value)  # type: ignore[call-arg, arg-type]


@builder
def order_members(kind: type, *names: str) -> None:
    """`vars(kind)` lists them as the class's body did. No value changes, so Python's caches stay right."""
    (members,) = gc.get_referents(vars(kind))
    for name in filter(members.__contains__, names):
        members[name] = members.pop(name)


@builder
def register_virtual(kind: abc.ABCMeta, subclass: type | None) -> None:
    if subclass is not None:
        abc.ABCMeta.register(kind, subclass)


@builder
def finish_protocol(kind: Any) -> None:
    """Since Python 3.12, a protocol lists its members as it is made, which was when it was empty."""
    if "__protocol_attrs__" in vars(kind):
        kind.__protocol_attrs__ = typing._get_protocol_attrs(kind)  # type: ignore[attr-defined]
    if vars(kind).get("_is_runtime_protocol"):
        typing.runtime_checkable(kind)


def virtual_subclasses(kind: type) -> list[type]:
    registry = abc._get_dump(kind)[0] if "_abc_impl" in vars(kind) else ()  # type: ignore[attr-defined]
    return sorted(filter(None, (reference() for reference in registry)), key=kind_name)


def _is_special(name: Any) -> bool:
    return str(name).startswith("__")


def _is_made_with_class(kind: type, name: str, member: Any) -> bool:
    if isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
        return member.__objclass__ is kind or name in MADE_BY_PYTHON
    if name in ("__init__", "__subclasshook__"):
        return getattr(getattr(member, "__func__", member), "__module__", None) == "typing"
    return name in MADE_BY_PYTHON or type(member).__name__ == "CField"


def _skeleton(kind: type) -> Recipe:
    namespace = ["__module__", kind.__module__, "__qualname__", kind.__qualname__]
    for name in ("__slots__", "__orig_bases__", "_type_", "_length_"):
        if name in vars(kind):
            namespace += [name, vars(kind)[name]]
    # An inherited metaclass need have no name of its own.
    meta = Recipe(call, type, kind.__base__) if type(kind) is type(kind.__base__) else type(kind)
    return Recipe(new_class, meta, kind.__name__, Recipe(new_tuple, *kind.__bases__), *namespace)


def _by_value(saving: Saving, kind: type) -> Recipe:
    members = {name: held for name, held in vars(kind).items() if not _is_made_with_class(kind, name, held)}
    if issubclass(kind, enum.Enum):
        recipe = generated.reduce_enum(saving, kind, members)
    elif "_field_defaults" in members and tuple in kind.__bases__:
        recipe = generated.reduce_named_tuple(saving, kind, members)
    else:
        recipe = _skeleton(kind)
    generating = generated.take_dataclass_methods(kind, members)
    compiling = generated.take_model_schema(kind, members)
    # Methods come first: an attribute may be an instance, which needs them to load.
    first = [name for name in members if isinstance(members[name], METHOD_KINDS)]
    first += [name for name in members if _is_special(name) and name not in first]
    rest = [name for name in members if name not in first]
    recipe.steps += [(set_member, name, members[name]) for name in first] + generating
    recipe.steps += [(set_member, name, members[name]) for name in rest]
    names = [name for name in members if not _is_special(name)]
    if rest and names[-len(rest) :] != rest:
        recipe.steps.append((order_members, *names))
    recipe.steps += annotation_steps(kind) + compiling
    if members.get("_is_protocol"):
        recipe.steps.append((finish_protocol,))
    recipe.steps += [(register_virtual, Recipe(optional, subclass)) for subclass in virtual_subclasses(kind)]
    return recipe


@reducer("builtins.type", subclasses=True)
def _class(saving: Saving, kind: type) -> Recipe:
    if kind_name(type(kind)) == "_ctypes.PyCArrayType" and kind.__bases__[0].__name__ == "Array":
        element, length = vars(kind)["_type_"], vars(kind)["_length_"]
        return Recipe(call, operator.mul, element, length, keeps_identity=False)
    if not is_from_notebook(saving, kind):
        if name := references.name_of(kind):
            return references.by_name(saving, *name)
        for home in ("types", kind.__module__):
            if references.is_importable(home) and (alias := references.name_in(home, kind)):
                return references.by_name(saving, home, alias)
        if recipe := references.by_replaced_name(saving, kind):
            return recipe
    if kind.__flags__ & (HEAP_TYPE | IMMUTABLE_TYPE) != HEAP_TYPE:
        raise Unmovable(f"the built-in class {kind.__name__}, which no module has")
    return declared_classes.reduce_declared(saving, kind) or _by_value(saving, kind)
