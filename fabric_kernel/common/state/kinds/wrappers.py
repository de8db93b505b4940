"""What decorators and `typing` make. Their insides differ between Pythons, so each is made anew."""

from __future__ import annotations

import contextlib
import functools
import gc
import typing
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds import references
from fabric_kernel.common.state.kinds.functions import is_from_notebook, register_overloads
from fabric_kernel.common.state.kinds.instances import add_attributes, attribute_steps
from fabric_kernel.common.state.recipes import Recipe, builder, call, optional, reducer

MAX_COUNTED = 100_000


@builder
def new_descriptor(kind: Any, base: Any, *arguments: Any) -> Any:
    descriptor = base.__new__(kind)
    base.__init__(descriptor, *arguments)
    return descriptor


def _added(value: Any, *skipped: str) -> tuple[Any, ...]:
    """A step for the attributes that the constructor doesn't make."""
    skipped += ("__annotations__", "__annotate__", "__type_params__")
    names = getattr(value, "__dict__", {})
    return (add_attributes, *(part for item in names.items() if item[0] not in skipped for part in item))


@reducer("builtins.property", subclasses=True)
def _property(saving: Saving, value: property) -> Recipe:
    parts = value.fget, value.fset, value.fdel, value.__doc__
    return Recipe(new_descriptor, type(value), property, *parts, steps=attribute_steps(saving, value))


@reducer("builtins.classmethod", "builtins.staticmethod", subclasses=True)
def _method_kind(saving: Saving, value: Any) -> Recipe:
    base = classmethod if isinstance(value, classmethod) else staticmethod
    return Recipe(new_descriptor, type(value), base, value.__func__, steps=[_added(value)])


@reducer("functools.cached_property", subclasses=True)
def _cached_property(saving: Saving, value: Any) -> Recipe:
    steps = [_added(value, "lock")]
    return Recipe(new_descriptor, type(value), functools.cached_property, value.func, steps=steps)


@builder
def new_cached_function(function: Any, maxsize: int | None, typed: bool) -> Any:
    # A partial can be pointed elsewhere, which lets `fill_cache` answer in the function's place.
    cached = functools.lru_cache(maxsize, typed)(functools.partial(function))
    return functools.update_wrapper(cached, function)


def _keyword_mark() -> Any:
    probe: Any = functools.lru_cache(None)(dict)
    probe(a=None)
    return next(iter(_cache_of(probe)))[0]


def _cache_of(cached: Any) -> dict[Any, Any]:
    return [held for held in gc.get_referents(cached) if type(held) is dict and held is not vars(cached)][-1]


def _cached_calls(cached: Any) -> list[tuple[Any, Any, Any]]:
    """`(arguments, keywords, result)`, oldest first."""
    parameters, cache = cached.cache_parameters(), _cache_of(cached)
    entries = list(cache.items())
    if parameters["maxsize"] is not None:
        # The collector is shown each entry's key, its result, and from 3.10 on its type.
        held = [
            item for item in gc.get_referents(cached) if getattr(item, "__name__", "") != "_lru_list_elem"
        ]
        held = held[held[0] is type(cached) :][: 2 * len(cache)]
        entries = list(zip(held[::2], held[1::2], strict=True))
    calls: list[tuple[Any, Any, Any]] = []
    mark = _keyword_mark()
    for key, result in entries:
        if key not in cache:
            return []
        parts = key if type(key) is tuple else (key,)
        split = next((place for place, part in enumerate(parts) if part is mark), None)
        if split is None:
            calls.append((parts[: len(parts) // 2] if parameters["typed"] else parts, {}, result))
        elif not parameters["typed"]:
            calls.append(
                (parts[:split], dict(zip(parts[split + 1 :: 2], parts[split + 2 :: 2], strict=True)), result)
            )
    return calls


@builder
def fill_cache(
    loading: Loading, cached: Any, calls: list[tuple[Any, Any, Any]] | None, hits: int = 0, misses: int = 0
) -> None:
    """The counts in `cache_info` can't be set, so calls that cost nothing run them up."""

    def fill() -> None:
        switch: Any = next(
            held for held in reversed(gc.get_referents(cached)) if type(held) is functools.partial
        )
        function = switch.func
        try:
            switch.__setstate__((int, (), {}, None))
            for _ in range(min(misses - len(calls or ()), MAX_COUNTED)):
                with contextlib.suppress(TypeError):
                    cached(None)
            for arguments, keywords, result in calls or ():
                switch.__setstate__((lambda *_, __result=result, **__: __result, (), {}, None))
                cached(*arguments, **keywords)
            for _ in range(min(hits, MAX_COUNTED) if calls else 0):
                cached(*arguments, **keywords)
        finally:
            switch.__setstate__((function, (), {}, None))

    if calls is None:
        loading.notice("its cached results could not be carried, and will be computed again.")
    loading.later(fill)


@reducer("functools._lru_cache_wrapper")
def _cached_function(saving: Saving, cached: Any) -> Recipe | None:
    if not is_from_notebook(saving, cached.__wrapped__) and references.name_of(cached):
        return None
    parameters = cached.cache_parameters()
    filling = (fill_cache, Recipe(optional, _cached_calls(cached)), *cached.cache_info()[:2])
    steps = [_added(cached, "cache_parameters"), filling]
    return Recipe(
        new_cached_function, cached.__wrapped__, parameters["maxsize"], parameters["typed"], steps=steps
    )


@reducer("functools.singledispatchmethod")
def _dispatching_method(saving: Saving, value: Any) -> Recipe:
    steps = [(register_overloads, dict(value.dispatcher.registry))]
    return Recipe(call, functools.singledispatchmethod, value.func, steps=steps)


@builder
def typing_object(kind: str, module: str | None, keywords: dict[str, Any], *arguments: Any) -> Any:
    made = getattr(typing, kind)(*arguments, **keywords)
    if module and kind != "TypeAliasType":
        made.__module__ = module
    return made


@reducer(
    "typing.TypeVar", "typing.ParamSpec", "typing.TypeVarTuple", "typing.NewType", "typing.TypeAliasType"
)
def _typing_name(saving: Saving, value: Any) -> Recipe | None:
    if references.name_of(value):
        return None
    kind = type(value).__name__
    keywords = {
        name: setting
        for name in ("bound", "covariant", "contravariant")
        if (setting := getattr(value, f"__{name}__", None))
    }
    arguments: tuple[Any, ...]
    if kind == "TypeAliasType":
        arguments, keywords = (value.__value__,), {"type_params": value.__type_params__}
    else:
        arguments = (value.__supertype__,) if kind == "NewType" else getattr(value, "__constraints__", ())
    return Recipe(typing_object, kind, value.__module__, keywords, value.__name__, *arguments)


@reducer("typing.ForwardRef", "annotationlib.ForwardRef")
def _forward_reference(saving: Saving, value: Any) -> Recipe:
    return Recipe(typing_object, "ForwardRef", None, {}, value.__forward_arg__, keeps_identity=False)


@builder
def union(*members: Any) -> Any:
    try:
        return functools.reduce(lambda left, right: left | right, members)
    except TypeError:
        return typing.Union[members]  # noqa: UP007


@reducer("types.UnionType", "typing.Union")
def _union(saving: Saving, value: Any) -> Recipe:
    return Recipe(union, *value.__args__, keeps_identity=False)
