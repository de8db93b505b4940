"""A NaN equals nothing, so `in`, dict keys and `x is np.nan` all go by its identity, which pickle loses."""

from __future__ import annotations

import importlib
import math
import pickle
import struct
import sys
import zlib
from itertools import compress, count, repeat
from operator import is_
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.recipes import Recipe, builder, reducer

IN_PICKLE = pickle.BINFLOAT + struct.pack(">d", math.nan)


def of_numpy() -> Any:
    return getattr(sys.modules.get("numpy"), "nan", None)


@builder
def nan_of(module: str) -> float:
    """It is not worth installing NumPy for."""
    try:
        return importlib.import_module(module).nan
    except ImportError:
        return math.nan


@builder
def new_nan(bits: bytes) -> float:
    return struct.unpack("<d", bits)[0]


@reducer("builtins.float")
def _nan(saving: Saving, value: float) -> Recipe:
    if value is math.nan or value is of_numpy():
        return Recipe(nan_of, "math" if value is math.nan else "numpy", keeps_identity=False)
    return Recipe(new_nan, struct.pack("<d", value))


def places_in(segment: list[Any]) -> bytes:
    """Which of these items are `numpy.nan`, as in a column of objects. Empty if none is."""
    nan = of_numpy()
    if nan is None or not any(map(is_, segment, repeat(nan))):
        return b""
    return zlib.compress(bytes(map(is_, segment, repeat(nan))), 1)


@builder
def put_nans(items: list[Any], places: bytes) -> None:
    nan = nan_of("numpy")
    for place in compress(count(), zlib.decompress(places)):
        items[place] = nan
