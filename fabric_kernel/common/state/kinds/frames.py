"""pandas and Polars."""

from __future__ import annotations

import io
import os
import platform
import sys
import time
from operator import attrgetter
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds.arrays import new_array, warn_of_paths
from fabric_kernel.common.state.kinds.containers import new_tuple
from fabric_kernel.common.state.kinds.instances import add_attributes, reduce_instance
from fabric_kernel.common.state.recipes import Recipe, Unmovable, builder, call, reducer
from fabric_kernel.common.state.storage import Data

SMALL_FRAME = 256 * 1024
ROWS_AT_ONCE = 128 * 1024
MAX_WAITS_FOR_A_THREAD = 1000
HALF_CHANGED = "a DataFrame whose columns a thread is changing"


# Frames that share memory copy it before a write, but only if they know of each other. Arrays come back
# sharing memory as they did, so this knowledge must come back too.


@reducer("pandas.BlockValuesRefs", pure=True)
def _sharers(saving: Saving, sharers: Any) -> Recipe:
    return Recipe(call, type(sharers))


@builder
def join_block(block: Any, sharers: Any) -> None:
    block.refs = sharers
    sharers.add_reference(block)


@builder
def join_index(index: Any, sharers: Any) -> None:
    index._references = sharers
    sharers.add_index_reference(index)


@reducer("pandas.Block", subclasses=True, pure=True)
def _block(saving: Saving, block: Any) -> Recipe:
    recipe = reduce_instance(saving, block)
    if getattr(block, "refs", None) is not None:
        recipe.steps.append((join_block, block.refs))
    return recipe


@reducer("pandas.Index", subclasses=True, pure=True)
def _index(saving: Saving, index: Any) -> Recipe:
    recipe = reduce_instance(saving, index)
    # A range has no memory to share.
    if type(index).__name__ != "RangeIndex" and getattr(index, "_references", None) is not None:
        recipe.steps.append((join_index, index._references))
    return recipe


@reducer("pandas.SingleBlockManager", pure=True)
def _series_manager(saving: Saving, manager: Any) -> Recipe:
    return Recipe(call, type(manager), manager.blocks[0], manager.axes[0])


@reducer("pandas.BlockManager", pure=True)
def _frame_manager(saving: Saving, manager: Any) -> Recipe:
    blocks, axes = _between_changes(manager) if saving.running_thread else (manager.blocks, manager.axes)
    # In a forked copy, a thread stopped wherever it was and never goes on.
    if os.getpid() != saving.session.process_id and not _fit([block.mgr_locs for block in blocks], axes[0]):
        raise Unmovable(HALF_CHANGED)
    return Recipe(call, type(manager), blocks, axes)


def _between_changes(manager: Any) -> tuple[tuple[Any, ...], list[Any]]:
    """Shallow copies, which a thread can't change."""
    for _ in range(MAX_WAITS_FOR_A_THREAD):
        axes, blocks = list(manager.axes), manager.blocks
        places = list(map(attrgetter("mgr_locs"), blocks))
        if _fit(places, axes[0]):
            copies = tuple(block.copy(deep=False) for block in blocks)
            for copy, place in zip(copies, places, strict=True):
                copy.mgr_locs = place
            return copies, axes
        time.sleep(0.001)
    raise Unmovable(HALF_CHANGED)


def _fit(places: list[Any], labels: Any) -> bool:
    """A thread that adds a column changes the blocks' places and the labels in turn."""
    return sorted(column for place in places for column in place) == list(range(len(labels)))


@reducer("pandas.NDFrame", subclasses=True, pure=True)
def _frame(saving: Saving, frame: Any) -> Recipe:
    """Pickle would drop what a cell added, as in `frame.name = ...`."""
    recipe = reduce_instance(saving, frame)
    for name, value in vars(frame).items():
        if not name.startswith("_") and not hasattr(type(frame), name):
            recipe.steps.append((add_attributes, name, value))
    return recipe


@builder
def rebase_strings(loading: Loading, strings: Any) -> None:
    """For snapshots from before Arrow arrays rebased their own paths."""
    import pyarrow.compute

    name = "_pa_array" if hasattr(strings, "_pa_array") else "_data"
    column = getattr(strings, name)
    if any(
        pyarrow.compute.any(pyarrow.compute.starts_with(column, old)).as_py()
        for old in loading.fetcher.old_folders
    ):
        moved = [text and loading.fetcher.rebase(text) for text in column.to_pylist()]
        setattr(strings, name, pyarrow.chunked_array([moved], column.type))


@builder
def check_polars_paths(loading: Loading, data: Any) -> None:
    for column in data.get_columns() if hasattr(data, "get_columns") else [data]:
        if column.dtype == sys.modules["polars"].String:
            warn_of_paths(loading, lambda old: column.str.starts_with(old).any())  # noqa: B023


@builder
def polars_with_bytecode(loading: Loading, kind: Any, version: str, state: bytes) -> Any:
    if version != platform.python_version():
        raise Unmovable(f"it holds a Python function that Polars runs only on Python {version}")
    return polars_plan(loading, kind, state)


@builder
def polars_plan(loading: Loading, kind: Any, state: bytes) -> Any:
    for old in loading.fetcher.old_folders:
        if os.fsencode(old + os.sep) in state:
            loading.notice(f"a lazy plan still reads from the old workspace, {old}.")
    plan = kind.__new__(kind)
    plan.__setstate__(state)
    return plan


@reducer("polars.Expr", "polars.LazyFrame")
def _plan(saving: Saving, plan: Any) -> Recipe:
    state = plan.__getstate__()
    if b"cloudpickle" not in state:
        return Recipe(polars_plan, type(plan), state)
    saving.modules.add("cloudpickle")
    saving.notice("a Python function in a Polars expression keeps the present values of its globals.")
    return Recipe(polars_with_bytecode, type(plan), platform.python_version(), state)


@builder
def polars_numbers(name: str, *parts: Any) -> Any:
    import polars

    return polars.concat([polars.Series(name, part) for part in parts], rechunk=True)


@builder
def polars_column(loading: Loading, *parts: Data) -> Any:
    import polars

    frames = [polars.read_ipc(io.BytesIO(loading.fetcher.read(part))) for part in parts]
    return polars.concat(frames, rechunk=True).to_series()


def _column(saving: Saving, series: Any) -> Recipe:
    """In slices: Polars would serialise it all in one long call, into a second copy."""
    polars = sys.modules["polars"]
    is_bare = (
        series.dtype in (polars.Float64, polars.Float32, polars.Int64, polars.Int32)
        and not series.null_count()
    )
    parts: list[Any] = []
    for start in range(0, len(series), ROWS_AT_ONCE):
        rows = series.slice(start, ROWS_AT_ONCE).rechunk()
        if is_bare and "numpy" in sys.modules:
            numbers = rows.to_numpy()
            parts.append(
                Recipe(new_array, None, len(rows), numbers.dtype.str, "C", saving.store.put(numbers))
            )
        else:
            parts.append(saving.store.put(rows.to_frame().write_ipc(None).getbuffer()))
    if isinstance(parts[0], Recipe):
        saving.modules.add("numpy")
        return Recipe(polars_numbers, series.name, *parts)
    return Recipe(polars_column, *parts)


@reducer("polars.DataFrame", "polars.Series")
def _polars(saving: Saving, data: Any) -> Recipe:
    recipe = _by_column(saving, data) or reduce_instance(saving, data)
    recipe.steps.append((check_polars_paths,))
    return recipe


def _by_column(saving: Saving, data: Any) -> Recipe | None:
    polars = sys.modules["polars"]
    is_series = isinstance(data, polars.Series)
    columns = [data] if is_series else data.get_columns()
    if any(column.dtype == polars.Object for column in columns):
        if is_series:
            return Recipe(call, polars.Series, data.name, data.to_list(), polars.Object)
        return Recipe(call, polars.DataFrame, columns)
    if not len(data) or data.estimated_size() < SMALL_FRAME:
        return None
    saving.modules.add("polars")
    if is_series:
        return _column(saving, data)
    return Recipe(call, polars.DataFrame, Recipe(new_tuple, *(_column(saving, column) for column in columns)))
