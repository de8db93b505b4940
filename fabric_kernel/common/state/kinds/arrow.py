"""Arrow arrays, whose paths in the workspace must go on matching those in lists and dicts."""

from __future__ import annotations

import os
import re
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds.arrays import warn_of_paths
from fabric_kernel.common.state.kinds.instances import reduce_instance
from fabric_kernel.common.state.recipes import Recipe, builder, reducer

TEXT_TYPES = ("string", "large_string")


@builder
def rebased_arrow_array(loading: Loading, values: Any) -> Any:
    def mentions(old: str) -> bool:
        pattern = re.compile(re.escape(os.fsencode(old)))
        return any(pattern.search(memoryview(buffer)) for buffer in _buffers(values))

    if not any(map(mentions, loading.fetcher.old_folders)):
        return values
    import pyarrow

    if str(values.type) in TEXT_TYPES:
        return pyarrow.array(
            [text and loading.fetcher.rebase(text) for text in values.to_pylist()], values.type
        )
    warn_of_paths(loading, mentions)
    return values


def _buffers(values: Any) -> list[Any]:
    labels = _buffers(values.dictionary) if hasattr(values, "dictionary") else []
    return [buffer for buffer in values.buffers() if buffer is not None] + labels


@reducer("pyarrow.Array", subclasses=True, pure=True)
def _array(saving: Saving, values: Any) -> Recipe:
    recipe = reduce_instance(saving, values)
    return Recipe(rebased_arrow_array, recipe) if "string" in str(values.type) else recipe
