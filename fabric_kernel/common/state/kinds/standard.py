"""Types of the standard library that pickle refuses, or copies when it shouldn't."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import pathlib
import re
import struct
import sys
import types
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds import references
from fabric_kernel.common.state.kinds.containers import listed, pairs
from fabric_kernel.common.state.kinds.instances import add_attributes, attribute_steps, new_instance, set_slot
from fabric_kernel.common.state.recipes import (
    Items,
    Recipe,
    Unmovable,
    attribute,
    builder,
    call,
    call_method,
    reducer,
)


@reducer("functools.KeyWrapper")
def _sort_key(saving: Saving, key: Any) -> Recipe:
    compare = next(held for held in gc.get_referents(key) if held is not type(key))
    recipe = Recipe(call, functools.cmp_to_key, compare)
    return recipe if key.obj is None else Recipe(call, recipe, key.obj)


@reducer("random.SystemRandom")
def _stateless(saving: Saving, value: Any) -> Recipe:
    return Recipe(call, type(value))


@reducer("json.JSONDecoder", subclasses=True)
def _decoder(saving: Saving, decoder: Any) -> Recipe:
    kept = itertools.chain(*(item for item in vars(decoder).items() if item[0] != "scan_once"))
    return Recipe(new_instance, type(decoder), steps=[(add_attributes, *kept), (start_decoder,)])


@builder
def start_decoder(decoder: Any) -> None:
    decoder.scan_once = sys.modules["json.scanner"].make_scanner(decoder)


@reducer("pathlib.PosixPath", "pathlib.PurePosixPath", "pathlib.WindowsPath")
def _path(saving: Saving, path: pathlib.PurePath) -> Recipe:
    # As one text, so that a path in the workspace is seen to be one. Every system reads these slashes.
    return Recipe(call, type(path), path.as_posix())


@reducer("re.Pattern")
def _pattern(saving: Saving, pattern: re.Pattern[Any]) -> Recipe:
    return Recipe(call, re.compile, pattern.pattern, pattern.flags, keeps_identity=False)


@reducer("re.Match")
def _match(saving: Saving, match: re.Match[Any]) -> Recipe:
    for start in (match.pos, match.start()):
        for method in ("match", "fullmatch", "search"):
            twin = getattr(match.re, method)(match.string, start, match.endpos)
            if twin and twin.regs == match.regs:
                return Recipe(call_method, match.re, method, match.string, start, match.endpos)
    raise Unmovable("a match that its pattern doesn't find again")


@reducer("_struct.Struct")
def _struct(saving: Saving, layout: struct.Struct) -> Recipe:
    return Recipe(call, struct.Struct, layout.format)


@reducer("itertools.count")
def _count(saving: Saving, counter: Any) -> Recipe | None:
    # Python 3.14 pickles nothing of itertools.
    if numbers := re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(counter)):
        return Recipe(call, itertools.count, int(numbers[1]), int(numbers[2] or 1))
    return None


@reducer(
    "collections.Counter", "collections.OrderedDict", "collections.defaultdict", subclasses=True, pure=True
)
def _mapping(saving: Saving, mapping: Any) -> Recipe | None:
    """Pickle would call a subclass's constructor, and with no arguments."""
    kind = type(mapping)
    own = kind.__mro__[: next(n for n, base in enumerate(kind.__mro__) if base.__module__ == "collections")]
    if any(f"__{hook}__" in vars(base) for base in own for hook in ("reduce", "reduce_ex", "setstate")):
        return None
    steps = attribute_steps(saving, mapping)
    if isinstance(mapping, collections.OrderedDict):
        columns = listed(collections.OrderedDict.keys(mapping), collections.OrderedDict.values(mapping))
        return Recipe(
            new_instance, kind, collections.OrderedDict, steps=[*steps, Items("ordered", columns, True)]
        )
    if isinstance(mapping, collections.defaultdict):
        steps.append((set_slot, "default_factory", mapping.default_factory))
    return Recipe(new_instance, kind, dict, steps=[*steps, pairs("dict", mapping)])


@reducer("decimal.Context")
def _decimal_context(saving: Saving, context: Any) -> Recipe | None:
    current = sys.modules["decimal"].getcontext
    return Recipe(call, current) if context is current() else None


@reducer("builtins.builtin_function_or_method")
def _builtin(saving: Saving, function: Any) -> Recipe | None:
    owner = function.__self__
    if isinstance(owner, types.ModuleType) and not references.name_of(function):
        return references.by_replaced_name(saving, function)
    if owner is not None and not isinstance(owner, types.ModuleType) and hasattr(owner, function.__name__):
        return Recipe(attribute, owner, function.__name__, keeps_identity=False)
    return None


@reducer("logging.Handler", subclasses=True)
def _handler(saving: Saving, handler: Any) -> Recipe:
    steps = [(start_handler,), *attribute_steps(saving, handler)]
    return Recipe(new_instance, type(handler), steps=steps)


@builder
def start_handler(handler: Any) -> None:
    sys.modules["logging"].Handler.__init__(handler)


@builder
def complete_parser(part: Any) -> None:
    """Adds the attributes that this Python's argparse has, and the other's hadn't."""
    argparse = sys.modules["argparse"]
    fresh = argparse.Action([], "") if isinstance(part, argparse.Action) else argparse.ArgumentParser()
    for name, default in vars(fresh).items():
        vars(part).setdefault(name, default)


@reducer("argparse.Action", "argparse.ArgumentParser", subclasses=True)
def _parser(saving: Saving, part: Any) -> Recipe:
    kept = (item for item in vars(part).items() if item[0] != "_cached_formatter")
    return Recipe(
        new_instance, type(part), steps=[(add_attributes, *itertools.chain(*kept)), (complete_parser,)]
    )


@reducer("builtins.getset_descriptor", "builtins.member_descriptor")
def _descriptor(saving: Saving, descriptor: Any) -> Recipe:
    return Recipe(attribute, descriptor.__objclass__, descriptor.__name__, keeps_identity=False)


@reducer("builtins.super")
def _super(saving: Saving, proxy: Any) -> Recipe:
    # Pickle would ask the object behind it, and so make a copy of that.
    return Recipe(call, super, proxy.__thisclass__, proxy.__self__)
