"""What a library's `__getstate__` leaves out of an object, and whether its load brings that back."""

from __future__ import annotations

import atexit
import mmap
import os
import re
import shutil
import tempfile
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds import references
from fabric_kernel.common.state.recipes import ATOMS, Recipe, Unmovable, builder, reducer, set_attribute
from fabric_kernel.common.state.regions import mapped_paths
from fabric_kernel.common.state.storage import CHUNK, Data, Stream, size_of

# The omissions of these libraries are known to be made good.
TRUSTED = frozenset(
    {"matplotlib", "numpy", "pandas", "polars", "scipy", "sklearn", "torch", "pydantic", "ipywidgets"}
)
MADE_AGAIN = re.compile(
    r"cache|lock|log|hash|repr|ref|memo|thread|pool|local|lazy|iter|context", re.IGNORECASE
)
NATIVE_HANDLE = re.compile(r"handle$|ptr|pointer", re.IGNORECASE)
MAX_FILE_BYTES = 2 << 30


def _state_of(reduction: Any) -> Any:
    return reduction[2] if type(reduction) is tuple and len(reduction) > 2 else None


def left_out(value: Any, reduction: Any) -> list[str]:
    """The attributes that hold something which the reduction's state lacks."""
    state = _state_of(reduction)
    if type(state) is not dict or not type(value).__dictoffset__:
        return []
    kept = {id(held) for held in (*state.values(), *reduction[1])}
    return [
        name
        for name, held in list(object.__getattribute__(value, "__dict__").items())
        if type(held) not in ATOMS
        and state.get(name) is None
        and id(held) not in kept
        and not (type(held) in (list, dict, set, tuple) and not held)
        and not MADE_AGAIN.search(name)
        and not hasattr(type(getattr(type(value), name, None)), "__get__")  # A cached property or a method.
    ]


def is_configured(saving: Saving, kind: type) -> bool:
    """Whether settings of the class's library travel too."""
    if "configured" not in saving.memo:
        settings = saving.session.libraries().settings.values() if saving.whole else ()
        saving.memo["configured"] = {setting.path[0][1].partition(".")[0] for setting in settings}
    return str(kind.__module__).partition(".")[0] in saving.memo["configured"]


def _keys_to_settings(saving: Saving, value: Any, reduction: Any) -> list[tuple[str, int]]:
    """A library blanks an object's key into its own tables, as HoloViews does, expecting those to be gone."""
    state = _state_of(reduction)
    if type(state) is not dict or not type(value).__dictoffset__ or not is_configured(saving, type(value)):
        return []
    numbers = [item for item in vars(value).items() if type(item[1]) is int and state.get(item[0], 0) is None]
    return [item for item in numbers if item[0] in ("id", "key") or item[0].endswith("_id")]


def is_trusted(saving: Saving, kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in TRUSTED or references.is_the_users(saving, kind)


def guard(saving: Saving, value: Any, reduction: Any) -> tuple[Any, list[Any]]:
    """The reduction, with the files that it needs, and the steps that check the loaded object."""
    kind = type(value)
    if is_trusted(saving, kind):
        return reduction, []
    steps = [(set_attribute, *item) for item in _keys_to_settings(saving, value, reduction)]
    if not (names := left_out(value, reduction)):
        return reduction, steps
    state = {name: _with_file(saving, held) for name, held in reduction[2].items()}
    is_replaced = bool(state.keys() - vars(value).keys())
    if not is_replaced and not hasattr(kind, "__len__") and any(map(NATIVE_HANDLE.search, names)):
        saving.notice(f"what its {kind.__name__} keeps in compiled code is left out by its own pickling.")
    return (*reduction[:2], state, *reduction[3:]), [*steps, (check_arrival, length_of(value), *names)]


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:  # It has no length, or none in its present state.
        return None


@builder
def check_arrival(loading: Loading, target: Any, length: int | None, *names: str) -> None:
    def check() -> None:
        kind, found = type(target).__name__, None if length is None else length_of(target)
        if found != length:
            raise Unmovable(f"its {kind} has {length} items, and its own pickling brings back {found or 0}")
        if missing := [name for name in names if vars(target).get(name) is None]:
            loading.notice(
                f"its {kind} comes back without {', '.join(missing)}, which its own pickling drops."
            )

    loading.later(check)


def _with_file(saving: Saving, held: Any) -> Any:
    """A mapped file outside the workspace, such as a data set's cache, is part of the object's data."""
    path = os.fspath(held) if type(held) is str or isinstance(held, os.PathLike) else ""
    if (
        type(path) is not str
        or not os.path.isabs(path)
        or saving.session.holds(path)
        or not os.path.isfile(path)
    ):
        return held
    if "mapped paths" not in saving.memo:
        saving.memo["mapped paths"] = mapped_paths()
    if os.path.realpath(path) not in saving.memo["mapped paths"] or os.path.getsize(path) > MAX_FILE_BYTES:
        saving.notice(f"it reads {path} as it loads, and only files in the workspace follow it elsewhere.")
        return held
    if ("file", path) not in saving.memo:
        stream = Stream(saving.store)
        with open(path, "rb") as file:
            shutil.copyfileobj(file, stream, CHUNK)
        saving.memo["file", path] = _MappedFile(type(held), path, stream.finish())
    return saving.memo["file", path]


class _MappedFile:
    def __init__(self, kind: type, path: str, data: Data) -> None:
        self.recipe = Recipe(cached_file, kind, path, data)


@reducer("fabric_kernel._MappedFile")
def _mapped_file(saving: Saving, file: _MappedFile) -> Recipe:
    return file.recipe


@builder
def cached_file(loading: Loading, kind: type, path: str, data: Data) -> Any:
    """Its old path if this process has that file in use. Otherwise a copy, which goes with the process."""
    if os.path.realpath(path) in mapped_paths() and os.path.getsize(path) == size_of(data):
        return kind(path)
    folder = tempfile.mkdtemp(prefix="fabric-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with open(os.path.join(folder, os.path.basename(path)), "w+b") as file:
        # Really written, so that a full disk is an error here and not a crash in the map.
        for start in range(0, size_of(data), CHUNK):
            file.write(bytes(min(CHUNK, size_of(data) - start)))
        file.flush()
        with mmap.mmap(file.fileno(), 0) as memory:
            loading.fetcher.read_into(data, memory)
    return kind(file.name)
