"""How a class lays out its instances, and whether it has ways of its own to be pickled."""

from __future__ import annotations

import sys
import types
from typing import Any, NamedTuple

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds import references, versions

HEAP_TYPE = 1 << 9
IMMUTABLE_TYPE = 1 << 8
PICKLE_HOOKS = frozenset(
    f"__{name}__" for name in ("reduce", "reduce_ex", "getstate", "setstate", "getnewargs", "getnewargs_ex")
)
OTHER_HOOKS = frozenset({"__new__", "__getattr__", "__getattribute__", "__class__"})
VALUE_BASES = (tuple, str, bytes, int, float, complex, frozenset)
POINTER = 8


class Layout(NamedTuple):
    base: Any
    """The built-in type that holds all but the attributes, or None if the class has its own ways."""
    slots: list[tuple[str, Any]]
    is_ordinary: bool
    is_standard: bool = False
    """Whether the standard library sets its attributes, which then depend on the version."""


def is_written_in_python(kind: type) -> bool:
    if kind.__flags__ & (HEAP_TYPE | IMMUTABLE_TYPE) != HEAP_TYPE:
        return False
    slots = sum(isinstance(member, types.MemberDescriptorType) for member in vars(kind).values())
    inherited = getattr(kind.__base__, "__basicsize__", 0)
    has_c_constructor = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return not has_c_constructor and kind.__basicsize__ - inherited <= POINTER * (slots + 2)


def native_base(kind: type) -> Any:
    """The nearest of its classes that is not written in Python."""
    return next(base for base in kind.__mro__ if not is_written_in_python(base))


def class_attribute(kind: type, name: str) -> Any:
    """Or None. Unlike `getattr`, this runs no descriptor: a mock's would add a child to it."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def has_python_method(kind: type, name: str) -> bool:
    return type(class_attribute(kind, name)) is types.FunctionType


def names_of(kind: type) -> set[str]:
    """What those of its classes that are written in Python define."""
    return {name for base in kind.__mro__ if is_written_in_python(base) for name in vars(base)}


def _find_layout(kind: type) -> Layout:
    written = [base for base in kind.__mro__ if is_written_in_python(base)]
    native = native_base(kind)
    slots = [
        (name, member)
        for base in written
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and member.__objclass__ is base
    ]
    # What `namedtuple` adds only repeats what the tuple holds.
    custom = [base for base in written if not (native is tuple and "_field_defaults" in vars(base))]
    defined = {name for base in custom for name in vars(base)}
    # Python 3.10's pickle would ask a `__getattr__` for hooks, and a mock's invents them without end.
    library_new = "__getattr__" not in defined and any(
        "__new__" in vars(base) and references.name_of(base) for base in custom
    )
    if defined & PICKLE_HOOKS or library_new or native not in (object, list, dict, set, *VALUE_BASES):
        return Layout(None, slots, False)
    is_ordinary = (
        bool(written)
        and (native is object or (native is tuple and len(custom) < len(written)))
        and not defined & OTHER_HOOKS
        and not (slots and "__setattr__" in defined)
    )
    is_standard = bool(kind.__dictoffset__ and versions.standard_constructors(kind))
    return Layout(native, slots, is_ordinary, is_standard)


def layout_of(saving: Saving, kind: type) -> Layout:
    key = ("layout", id(kind))
    if key not in saving.memo:
        saving.memo[key] = _find_layout(kind), kind
    return saving.memo[key][0]


def standard_parent(saving: Saving, kind: type) -> type | None:
    """The standard library's class that the user's `kind` extends, if it leaves all pickling to that."""
    key = ("parent", id(kind))
    if key not in saving.memo:
        own = [base for base in kind.__mro__ if references.is_the_users(saving, base)]
        parent = next(base for base in kind.__mro__ if base not in own)
        is_standard = str(parent.__module__).partition(".")[0] in sys.stdlib_module_names
        is_left = own and all(PICKLE_HOOKS.isdisjoint(vars(base)) for base in own)
        saving.memo[key] = parent if is_standard and is_left else None, kind
    return saving.memo[key][0]
