"""A figure whose canvas is a widget (`%matplotlib widget`). It keeps the canvas that the page shows."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from fabric_kernel.common.state.context import Loading
from fabric_kernel.common.state.kinds.instances import set_state
from fabric_kernel.common.state.kinds.widgets import is_open_widget, open_loaded
from fabric_kernel.common.state.recipes import Recipe, builder, optional


def keep_canvas(figure: Any, recipe: Recipe) -> None:
    """Changes the recipe of the figure's own pickling, which would make a second canvas."""
    canvas, state = figure.canvas, next(step[1] for step in recipe.steps if step[0] is set_state)
    handlers = [
        (signal, number, function)
        for signal, callbacks in canvas.callbacks.callbacks.items()
        for number, reference in callbacks.items()
        if getattr(function := reference(), "__module__", "") == "matplotlib.backend_bases"
    ]
    number = canvas.manager.num if state.pop("_restore_to_pylab", False) else None
    recipe.steps.append((adopt_canvas, Recipe(optional, [canvas, handlers]), number))


@builder
def adopt_canvas(loading: Loading, figure: Any, carried: list[Any] | None, number: int | None) -> None:
    """`number` is pyplot's. Where the canvas can't be loaded, the figure gets the backend's own."""

    def finish() -> None:
        canvas, handlers = carried or (None, [])
        open_loaded(canvas)
        if is_open_widget(canvas):
            _reconnect(figure, canvas, handlers)
        if number is not None:
            _give_to_pyplot(figure, number)

    loading.later(finish)


def _reconnect(figure: Any, canvas: Any, handlers: list[tuple[str, int, Any]]) -> None:
    figure.set_canvas(canvas)
    figure._set_dpi(figure.dpi * canvas.device_pixel_ratio, forward=False)
    registry = canvas.callbacks
    numbers = registry._cid_gen
    for signal, number, function in handlers:  # The toolbar knows them by their numbers.
        registry._cid_gen = iter([number])
        registry.connect(signal, function)
    registry._cid_gen = numbers
    canvas._force_full = True
    canvas.draw_idle()


def _give_to_pyplot(figure: Any, number: int) -> None:
    pyplot, figures = import_module("matplotlib.pyplot"), sys.modules["matplotlib._pylab_helpers"].Gcf
    if number in figures.figs:
        number = max(figures.figs) + 1
    manager = figure.canvas.manager or pyplot._get_backend_mod().new_figure_manager_given_figure(
        number, figure
    )
    manager.num = number
    vars(manager).pop("_cidgcf", None)
    figures._set_new_active_manager(manager)


def close_figures() -> None:
    """Before a restore. To close a canvas would take it off the page, where its successor needs it."""
    figures = sys.modules["matplotlib._pylab_helpers"].Gcf.figs
    for number, manager in list(figures.items()):
        if is_open_widget(manager.canvas):
            del figures[number]
    sys.modules["matplotlib.pyplot"].close("all")
