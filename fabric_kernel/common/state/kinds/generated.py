"""Classes whose members Python or pydantic generated. These are generated again, by the target's own."""

from __future__ import annotations

import collections
import dataclasses
import enum
import operator
import types
import typing
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds.containers import new_tuple
from fabric_kernel.common.state.kinds.functions import is_from_notebook
from fabric_kernel.common.state.recipes import Recipe, builder, call, kind_name, reducer, set_attribute

FIELD_SETTINGS = ("default", "default_factory", "init", "repr", "hash", "compare", "metadata", "kw_only")
MODEL_SCHEMA = ("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__")
NAMED_TUPLE_MEMBERS = ("_fields", "_field_defaults", "__match_args__", "__new__")


@builder
def new_enum(meta: Any, name: str, bases: tuple[type, ...], boundary: str | None, *members: Any) -> Any:
    """`members` are `(name, value, arguments for the mixed-in type)`. No code of the notebook's runs."""

    def make_member(kind: Any, number: Any) -> Any:
        _, value, arguments = members[number[0] if kind._member_type_ is tuple else number]
        member = (kind._member_type_ if arguments else object).__new__(kind, *arguments)
        member._value_ = value
        return member

    def initialise(*_: Any) -> None:
        pass

    namespace = enum.EnumMeta.__prepare__(name, bases)
    namespace["__new__"], namespace["__init__"] = make_member, initialise
    for number, member in enumerate(members):
        namespace[member[0]] = (number,)
    settings = {"boundary": getattr(enum, boundary)} if boundary and hasattr(enum, boundary) else {}
    made: Any = enum.EnumMeta.__new__(meta, name, bases, namespace, **settings)
    for helper in ("__init__", "__new_member__"):
        if helper in vars(made):
            type.__delattr__(made, helper)
    return made


@builder
def finish_member(kind: Any, name: str, attributes: dict[str, Any]) -> None:
    vars(kind[name]).update(attributes)


def _mixed_in_value(member: Any) -> tuple[Any, ...]:
    mixed_in = member._member_type_
    if hasattr(mixed_in, "__getnewargs__"):
        return mixed_in.__getnewargs__(member)
    return mixed_in.__reduce__(member)[1] if "__reduce__" in vars(mixed_in) and mixed_in is not object else ()


def reduce_enum(saving: Saving, kind: Any, members: dict[str, Any]) -> Recipe:
    for name, held in list(members.items()):
        is_internal = name.startswith("_") and name.endswith("_") and name != "__doc__"
        is_own = is_from_notebook(saving, held) and not _is_dataclass_method(held)
        if name in kind.__members__ or (is_internal and not is_own):
            del members[name]
    members.update(__module__=kind.__module__, __qualname__=kind.__qualname__)
    described, steps = [], []
    for name, member in kind.__members__.items():
        described.append(Recipe(new_tuple, name, member._value_, _mixed_in_value(member)))
        own = {key: held for key, held in vars(member).items() if not (key[0] == key[-1] == "_")}
        steps += [(finish_member, name, own)] if own else []
    boundary = getattr(getattr(kind, "_boundary_", None), "name", None)
    return Recipe(new_enum, type(kind), kind.__name__, kind.__bases__, boundary, *described, steps=steps)


@reducer("enum.Enum", subclasses=True)
def _enum_member(saving: Saving, member: enum.Enum) -> Recipe:
    kind = type(member)
    if kind.__members__.get(member._name_) is member:
        return Recipe(call, operator.getitem, kind, member._name_, keeps_identity=False)
    return Recipe(call, kind, member._value_, keeps_identity=False)


@builder
def new_named_tuple(name: str, fields: tuple[str, ...], defaults: Any, bases: tuple[type, ...]) -> type:
    made = collections.namedtuple(name, fields, rename=True, defaults=defaults)  # type: ignore[misc]
    if bases != made.__bases__:
        made.__bases__ = bases
    return made


def reduce_named_tuple(saving: Saving, kind: Any, members: dict[str, Any]) -> Recipe:
    for name, held in list(members.items()):
        home = getattr(getattr(held, "__func__", held), "__globals__", None)
        if name in kind._fields or name in NAMED_TUPLE_MEMBERS or home is vars(collections):
            del members[name]
    members.update(__module__=kind.__module__, __qualname__=kind.__qualname__)
    return Recipe(new_named_tuple, kind.__name__, kind._fields, kind.__new__.__defaults__, kind.__bases__)


@builder
def new_field(*settings: Any) -> Any:
    return dataclasses.field(**dict(zip(FIELD_SETTINGS, settings, strict=True)))


@reducer("dataclasses.Field")
def _field(saving: Saving, field: Any) -> Recipe:
    # A class that has been to a worker and back, by cloudpickle, has copies of the module's markers.
    marker = getattr(dataclasses, field._field_type.name) if field._field_type else None
    steps = [
        (set_attribute, *pair)
        for pair in (("name", field.name), ("type", field.type), ("_field_type", marker))
    ]
    settings = [getattr(field, name) for name in FIELD_SETTINGS]
    missing = dataclasses.MISSING
    return Recipe(
        new_field, *(missing if type(each) is type(missing) else each for each in settings), steps=steps
    )


def _is_dataclass_method(member: Any) -> bool:
    if not isinstance(member, types.FunctionType):
        return False
    # The former wrap `__repr__`, or are used as they are. Python 3.10 has no `co_qualname`.
    return member.__globals__.get("__name__") in ("dataclasses", "reprlib") or (
        member.__code__.co_filename == "<string>"
        and member.__name__.startswith("__")
        and "__create_fn__" in getattr(member.__code__, "co_qualname", "__create_fn__")
    )


def take_dataclass_methods(kind: Any, members: dict[str, Any]) -> list[Any]:
    """Removes the generated methods from `members`, and returns the step that makes them again."""
    if "__dataclass_params__" not in members:
        return []
    parameters = members.pop("__dataclass_params__")
    if "__pydantic_validator__" in members:
        # It holds the generated `__init__`, which pydantic has replaced.
        members.pop("__signature__", None)
    names = [name for name, member in members.items() if _is_dataclass_method(member)]
    for name in names:
        del members[name]
    settings = {
        name: getattr(parameters, name) for name in ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
    }
    return [(add_dataclass_methods, settings | {"slots": "__slots__" in vars(kind)}, names)]


@builder
def add_dataclass_methods(kind: Any, settings: dict[str, bool], names: list[str]) -> None:
    """Has them generated for a twin, so that nothing else about the class is touched."""
    markers = {"_FIELD_CLASSVAR": typing.ClassVar, "_FIELD_INITVAR": dataclasses.InitVar}
    namespace: dict[str, Any] = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    namespace.update(__annotations__={}, __doc__="A twin.")
    for name, field in kind.__dataclass_fields__.items():
        if field._field_type.name != "_FIELD_CLASSVAR":
            namespace["__annotations__"][name] = markers.get(field._field_type.name, field.type)
            namespace[name] = new_field(*(getattr(field, setting) for setting in FIELD_SETTINGS))
    if hasattr(kind, "__post_init__"):
        namespace["__post_init__"] = None
    first = type(kind.__name__, (), namespace)
    twin: Any = dataclasses.dataclass(**settings)(first)
    type.__setattr__(kind, "__dataclass_params__", twin.__dataclass_params__)
    for name in (*names, "__replace__"):
        if (method := vars(twin).get(name)) and name not in vars(kind):
            for cell in method.__closure__ or ():
                if cell.cell_contents is twin or cell.cell_contents is first:
                    cell.cell_contents = kind
            type.__setattr__(kind, name, method)


def is_model(bases: tuple[type, ...]) -> bool:
    return any(kind_name(kind) == "pydantic.BaseModel" for base in bases for kind in base.__mro__)


def take_model_schema(kind: type, members: dict[str, Any]) -> list[Any]:
    """Removes what pydantic compiled from `members`, and returns the step that compiles it again."""
    if not is_model(kind.__bases__) or "__pydantic_validator__" not in members:
        return []
    for name in (*MODEL_SCHEMA, "__signature__"):
        members.pop(name, None)
    members.update(__pydantic_complete__=False, __pydantic_parent_namespace__=None)
    if "__pydantic_setattr_handlers__" in members:
        members["__pydantic_setattr_handlers__"] = {}
    return [(compile_model,)]


@builder
def compile_model(loading: Loading, kind: Any) -> None:
    def rebuild() -> None:
        kind.model_rebuild(force=True, raise_errors=False, _types_namespace=loading.shell.user_ns)
        origin = kind.__pydantic_generic_metadata__
        if origin["origin"]:
            # So that `Box[int]` goes on meaning this class.
            from pydantic._internal._generics import set_cached_generic_type

            arguments = origin["args"]
            set_cached_generic_type(origin["origin"], arguments, kind, origin["origin"], arguments)

    loading.later(rebuild)
