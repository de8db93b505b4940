"""NumPy's and SciPy's functions."""

from __future__ import annotations

import gc
import sys
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds import references
from fabric_kernel.common.state.recipes import Recipe, builder, reducer


@reducer("scipy.rv_generic", subclasses=True)
def _distribution(saving: Saving, distribution: Any) -> Recipe | None:
    name = str(getattr(distribution, "name", ""))
    is_scipys = getattr(sys.modules["scipy.stats"], name, None) is distribution
    return references.by_name(saving, "scipy.stats", name) if is_scipys else None


@builder
def python_ufunc(function: Any, inputs: int, outputs: int, identity: Any) -> Any:
    import numpy

    return numpy.frompyfunc(function, inputs, outputs, **{} if identity is None else {"identity": identity})


@reducer("numpy.ufunc")
def _ufunc(saving: Saving, ufunc: Any) -> Recipe | None:
    if not ufunc.__name__.endswith(" (vectorized)"):
        return None
    saving.modules.add("numpy")
    return Recipe(python_ufunc, gc.get_referents(ufunc)[0], ufunc.nin, ufunc.nout, ufunc.identity)
