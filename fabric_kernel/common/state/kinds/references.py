"""Objects that the other process has too, and that travel by name: modules and what they define."""

from __future__ import annotations

import builtins
import importlib
import os
import sys
import types
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.recipes import ATOMS, Recipe, Unmovable, attribute, builder, reducer

ABSENT = object()
PROCESS_FIXTURES = {
    "sys": (
        "stdin",
        "stdout",
        "stderr",
        "__stdin__",
        "__stdout__",
        "__stderr__",
        "path",
        "argv",
        "modules",
        "version_info",
        "float_info",
    ),
    "builtins": ("__dict__", "help", "Ellipsis", "NotImplemented"),
    "os": ("environ",),
    "random": ("_inst",),
    "numpy.random.mtrand": ("_rand",),
    "matplotlib": ("rcParams", "colormaps"),
    "pandas": ("options",),
    "torch": ("default_generator",),
}
SHELL_FIXTURES = ("user_ns", "user_module", "kernel", "config", "events", "history_manager", "display_pub")

OLDER_NAMES = {("enum", "EnumType"): "EnumMeta"}

# What modules held under these names before a cell replaced it.
originals: dict[tuple[str, str], Any] = {}


def is_importable(name: Any) -> bool:
    module = sys.modules.get(name) if isinstance(name, str) and name != "__main__" else None
    if module is None:
        return False
    if "." in name:
        return is_importable(name.partition(".")[0])
    spec = getattr(module, "__spec__", None)
    if spec is None:
        # A lazy module that stands in for the real one has a file, but may have no spec.
        return hasattr(module, "__file__") or name in sys.builtin_module_names
    if not spec.has_location or name == "fabric_kernel":
        return True
    # Loaded from a path under a name of the user's choosing, it can't be found by that name.
    folder, file = os.path.split(str(spec.origin))
    return name in (file.partition(".")[0], os.path.basename(folder)) or "site-packages" in folder


def look_up(module: Any, path: str) -> Any:
    value = module
    for part in path.split("."):
        value = getattr(value, part, ABSENT)
        if value is ABSENT:
            break
    return value


def name_of(value: Any, path: str | None = None) -> tuple[str, str] | None:
    """The module and the dotted path under which another process finds this very object."""
    module = getattr(value, "__module__", None)
    if not isinstance(module, str) or not is_importable(module):
        return None
    for candidate in (path or getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
        if isinstance(candidate, str) and look_up(sys.modules[module], candidate) is value:
            return module, candidate
    return None


def name_in(module: str, value: Any) -> str | None:
    names = getattr(sys.modules.get(module), "__dict__", {})
    return next((name for name, held in list(names.items()) if held is value), None)


class _Searches(dict[int, tuple[Any, tuple[str, str] | None]]):
    """The results of searching every module for an object, which is too slow to do twice."""


def search_modules(saving: Saving, value: Any, name: str | None = None) -> tuple[str, str] | None:
    searches = saving.session.cache(_Searches)
    if id(value) not in searches:
        if name is None:
            found = _sentinels(saving).get(id(value))
        else:
            holders = (key for key, names in _module_namespaces() if names.get(name) is value)
            found = next(((key, name) for key in holders if is_importable(key)), None)
        searches[id(value)] = value, found
    return searches[id(value)][1]


def _module_namespaces() -> list[tuple[str, dict[str, Any]]]:
    return [
        (name, object.__getattribute__(module, "__dict__"))
        for name, module in list(sys.modules.items())
        if issubclass(type(module), types.ModuleType) and name not in ("__main__", "__mp_main__", "builtins")
    ]


def _sentinels(saving: Saving) -> dict[int, tuple[str, str]]:
    if "sentinels" not in saving.memo:
        saving.memo["sentinels"] = {
            id(held): (module, name)
            for module, names in reversed(_module_namespaces())
            for name, held in list(names.items())
            if type(held) is object and is_importable(module)
        }
    return saving.memo["sentinels"]


def by_name(saving: Saving, module: str, path: str) -> Recipe:
    saving.modules.add(module)
    if module == "collections" and path.startswith("_deque_"):
        module = "_collections"
    return Recipe(imported, module, OLDER_NAMES.get((module, path), path), keeps_identity=False)


def by_replaced_name(saving: Saving, value: Any) -> Recipe | None:
    """For a library's function or class whose place a patch or a reload has taken."""
    module, path = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    if not isinstance(module, str) or not is_importable(module):
        return None
    successor = look_up(sys.modules[module], path)
    if successor is ABSENT:
        return None
    leaf = "." + path.rpartition(".")[2]
    roots = (assigned.partition(".")[0] for assigned in saving.facts.assigned if assigned.endswith(leaf))
    mocks = sys.modules["unittest.mock"]._patch._active_patches if "unittest.mock" in sys.modules else ()
    if any(getattr(patch, "temp_original", None) is value for patch in mocks) or any(
        isinstance(saving.variables.get(root, sys.modules.get(root)), type | types.ModuleType)
        for root in roots
    ):
        originals.setdefault((module, path), value)
    elif (
        is_local_module(saving, sys.modules[module])
        and type(successor) is type(value)
        and successor.__qualname__ == path
        and not hasattr(successor, "__wrapped__")
    ):
        saving.notice(f"{module}.{path} was reloaded since it was used here, and comes back as it is now.")
    else:
        return None
    return by_name(saving, module, path)


def is_local_module(saving: Saving, module: Any) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and saving.session.holds(file) and "-packages" not in file


def is_the_users(saving: Saving, kind: type) -> bool:
    """Whether a cell or one of the workspace's modules defined this class."""
    return kind.__module__ == "__main__" or is_local_module(saving, sys.modules.get(kind.__module__))


@builder
def imported(module: str, path: str) -> Any:
    if (module, path) in originals:
        return originals[module, path]
    if module.partition(".")[0] == "pathlib" and path in ("PosixPath", "WindowsPath"):
        path = "WindowsPath" if os.name == "nt" else "PosixPath"  # Only the system's own has instances.
    # Private modules come and go between versions, while their package goes on exporting the name.
    candidate, first_error = module, None
    while candidate:
        try:
            found = importlib.import_module(candidate)
            if (value := look_up(found, path) if path else found) is not ABSENT:
                return value
        except ModuleNotFoundError as error:
            first_error = first_error or error
        candidate = candidate.rpartition(".")[0] if path else ""
    if first_error:
        raise Unmovable(f"it needs the module {first_error.name}, which is not installed here")
    raise Unmovable(f"it needs {module}.{path}, which doesn't exist here")


@builder
def this_shell(loading: Loading) -> Any:
    return loading.shell


@builder
def new_module(name: str, is_registered: bool) -> types.ModuleType:
    module = types.ModuleType(name)
    if is_registered:
        sys.modules[name] = module
    return module


@builder
def fill_module(module: types.ModuleType, names: dict[str, Any]) -> None:
    vars(module).update(names, __builtins__=builtins)


@reducer("builtins.module", subclasses=True)
def _module(saving: Saving, module: types.ModuleType) -> Recipe:
    name = module.__name__
    if sys.modules.get(name) is not module:
        name = next((key for key, held in list(sys.modules.items()) if held is module), name)
    is_registered = sys.modules.get(name) is module
    if is_registered and is_importable(name):
        return by_name(saving, name, "")
    parent, _, leaf = name.rpartition(".")
    if is_importable(parent) and getattr(sys.modules[parent], leaf, None) is module:
        return by_name(saving, parent, leaf)
    skipped = ("__builtins__", "__loader__", "__spec__", "__cached__")
    names = {key: value for key, value in vars(module).items() if key not in skipped}
    saving.fixtures[id(vars(module))] = Recipe(attribute, module, "__dict__", keeps_identity=False)
    return Recipe(new_module, name, is_registered, steps=[(fill_module, names)])


def _is_global(saving: Saving, path: tuple[tuple[str, Any], ...], value: Any) -> bool:
    """Whether a library's module holds `value` under this path, as after `config = library.config`."""
    found = sys.modules.get(path[0][1])
    for kind, key in path[1:]:
        is_step = (
            kind == "attribute" and isinstance(found, types.ModuleType) and not is_local_module(saving, found)
        )
        found = vars(found).get(key) if is_step else None
    return found is value


def find_fixtures(saving: Saving) -> None:
    """Notes the objects of which a copy would be wrong, such as `sys.stdout` and the namespace itself."""
    fixtures, shell = saving.fixtures, saving.shell
    for path in saving.facts.imports:
        module, _, name = path.rpartition(".")
        value = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if (
            id(value) in saving.variable_ids
            and type(value) not in ATOMS
            and not isinstance(value, type | types.FunctionType | types.ModuleType)
            and is_importable(module)
            and not is_local_module(saving, sys.modules[module])
        ):
            fixtures[id(value)] = by_name(saving, module, name)
    for name, steps in saving.session.libraries().finder.aliases.items():
        value = saving.variables.get(name)
        is_definition = isinstance(value, type | types.FunctionType | types.ModuleType)
        if type(value).__dictoffset__ and not is_definition and _is_global(saving, steps, value):
            recipe = by_name(saving, steps[0][1], ".".join(key for _, key in steps[1:]))
            fixtures.setdefault(id(value), recipe)
    for module, names in PROCESS_FIXTURES.items():
        for name in names if module in sys.modules else ():
            if (value := getattr(sys.modules[module], name, None)) is not None:
                fixtures.setdefault(id(value), Recipe(imported, module, name, keeps_identity=False))
    fixtures[id(shell)] = Recipe(this_shell, keeps_identity=False)
    held = [(shell, name) for name in SHELL_FIXTURES]
    for owner, name in [
        *held,
        (shell.history_manager, "input_hist_parsed"),
        (shell.history_manager, "output_hist"),
    ]:
        if (value := getattr(owner, name, None)) is not None:
            fixtures[id(value)] = Recipe(attribute, owner, name, keeps_identity=False)
