"""Classes that a library builds from their declaration, in compiled code or into registries of its own.

No copy of their members would work, so the `class` statement runs again, as an import would run it.
"""

from __future__ import annotations

import ast
from typing import Any

from fabric_kernel.common.state.cells import parse
from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds.code import LAZY_ANNOTATIONS
from fabric_kernel.common.state.kinds.layouts import native_base
from fabric_kernel.common.state.library.uses import KEEP_REGISTRIES
from fabric_kernel.common.state.recipes import Recipe, attribute, builder
from fabric_kernel.common.state.session import NO_FILE


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _registered_members(kind: type) -> dict[str, Any]:
    return {name: held for name, held in vars(kind).items() if _package(type(held)) in KEEP_REGISTRIES}


def reduce_declared(saving: Saving, kind: type) -> Recipe | None:
    """None for any other class, and for one whose statement is not known."""
    has_compiled_metaclass = _package(native_base(type(kind))) not in ("builtins", "_ctypes")
    if not (has_compiled_metaclass or _registered_members(kind)):
        return None
    log, namespace = saving.session.statements, saving.shell.user_ns
    name = next((name for name, held in list(namespace.items()) if held is kind and log.making(name)), "")
    numbers = [
        number for number in log.making(name) if name in (*log[number].binds, *log[number].stores_into)
    ]
    if not numbers or not all(log[number].text for number in numbers):
        return None
    first = parse(log[numbers[0]].text).body[0]
    if not (isinstance(first, ast.ClassDef) or "declarative_base(" in log[numbers[0]].text):
        return None
    inputs = {read: number for number in reversed(numbers) for read in log[number].reads if read != name}
    for read, number in inputs.items():
        if read not in namespace:
            return None
        later = log.assigned_after(read, number)
        if later and read in later.binds and "import " not in later.text:
            saving.notice(f"the class is declared again, with the value that {read} has now.")
    for member, held in _registered_members(kind).items():
        saving.fixtures[id(held)] = Recipe(attribute, kind, member, keeps_identity=False)
    text = "\n".join(log[number].text for number in numbers)
    values = [part for read in sorted(inputs) for part in (read, namespace[read])]
    return Recipe(declared_class, name, text, saving.shell.compile.flags & LAZY_ANNOTATIONS, *values)


@builder
def declared_class(loading: Loading, name: str, text: str, flags: int, *names_and_values: Any) -> type:
    """Its methods must see the live namespace, so that lends its names for the moment."""
    namespace = loading.shell.user_ns
    inputs = dict(zip(names_and_values[::2], names_and_values[1::2], strict=True))
    hidden = {each: namespace[each] for each in (name, *inputs) if each in namespace}
    loading.session.sources.append((NO_FILE, text))
    try:
        namespace.update(inputs)
        exec(compile(text, NO_FILE, "exec", flags, dont_inherit=True), namespace)
        return namespace[name]
    finally:
        for each in (name, *inputs):
            namespace.pop(each, None)
        namespace.update(hidden)
