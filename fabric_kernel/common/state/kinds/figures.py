"""Matplotlib and Plotly figures, which their own pickling would change."""

from __future__ import annotations

import itertools
import sys
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds.functions import is_from_notebook
from fabric_kernel.common.state.kinds.instances import (
    attribute_steps,
    new_instance,
    reduce_instance,
    set_state,
)
from fabric_kernel.common.state.kinds.live_figures import keep_canvas
from fabric_kernel.common.state.kinds.widgets import is_open_widget
from fabric_kernel.common.state.recipes import Recipe, attribute, builder, reducer

FILE_BACKENDS = tuple(f"matplotlib.backends.backend_{name}" for name in ("agg", "pdf", "ps", "svg"))


@reducer("plotly.Figure", "plotly.BasePlotlyType", subclasses=True)
def _plotly(saving: Saving, part: Any) -> Recipe:
    """Pickle would turn arrays into base64, reorder the layout, and cut traces off from their figure."""
    return Recipe(new_instance, type(part), steps=attribute_steps(saving, part))


@reducer("matplotlib.FigureCanvasBase", subclasses=True)
def _canvas(saving: Saving, canvas: Any) -> Recipe | None:
    # A figure makes itself a new canvas as it loads.
    is_current = id(canvas) in saving.variable_ids and canvas.figure.canvas is canvas
    return Recipe(attribute, canvas.figure, "canvas") if is_current else None


@builder
def number_figure(figure: Any, number: int) -> None:
    """Pyplot has given it the next free number."""
    managers, manager = sys.modules["matplotlib._pylab_helpers"].Gcf.figs, figure.canvas.manager
    if number not in managers:
        managers[number] = managers.pop(manager.num)
        manager.num = number
        vars(figure)["number" if "number" in vars(figure) else "_number"] = number


@builder
def attach_canvas(figure: Any, kind: Any) -> None:
    kind(figure)


@reducer("matplotlib.Figure", subclasses=True)
def _figure(saving: Saving, figure: Any) -> Recipe:
    recipe, canvas = reduce_instance(saving, figure), figure.canvas
    pyplot = sys.modules.get("matplotlib._pylab_helpers")
    if saving.whole and is_open_widget(canvas):
        keep_canvas(figure, recipe)
    elif pyplot and canvas.manager in pyplot.Gcf.figs.values():
        recipe.steps.append((number_figure, canvas.manager.num))
    elif type(canvas).__module__ in FILE_BACKENDS:
        recipe.steps.append((attach_canvas, type(canvas)))
    return recipe


def _is_the_users_callback(saving: Saving, function: Any) -> bool:
    return is_from_notebook(saving, function) or getattr(function, "__module__", "") == "matplotlib.widgets"


@reducer("matplotlib.CallbackRegistry")
def _callbacks(saving: Saving, registry: Any) -> Recipe:
    """Its `__getstate__` would draw a number from the counter, and drop what the notebook connected."""
    connected = {
        number
        for callbacks in registry.callbacks.values()
        for number, reference in callbacks.items()
        if _is_the_users_callback(saving, reference())
    }
    twin = object.__new__(type(registry))
    vars(twin).update(vars(registry), _cid_gen=itertools.count(int(repr(registry._cid_gen)[6:-1])))
    twin._pickled_cids = registry._pickled_cids | connected
    state = twin.__getstate__() | {"_pickled_cids": registry._pickled_cids}
    return Recipe(new_instance, type(registry), steps=[(set_state, state)])
