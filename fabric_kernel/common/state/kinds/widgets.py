"""ipywidgets, opened again under the ids that the page knows."""

from __future__ import annotations

import itertools
import sys
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds import references
from fabric_kernel.common.state.kinds.instances import add_attributes, new_instance
from fabric_kernel.common.state.recipes import Recipe, attribute, builder, reducer

_UNOPENED = "_fabric_unopened_id"


def live_widgets() -> dict[str, Any]:
    module = sys.modules.get("ipywidgets.widgets.widget")
    return getattr(module, "_instances", {})


def _is_widget(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("ipywidgets"), "Widget", ()))


def is_open_widget(value: Any) -> bool:
    return _is_widget(value) and vars(value).get("_trait_values", {}).get("comm") is not None


def silence_widget(widget: Any) -> None:
    """Retires a widget without telling the frontend, whose model goes on serving its successor."""
    if comm := widget._trait_values.get("comm"):
        comm._closed = True
        widget._trait_values["comm"] = None


@builder
def open_widget(loading: Loading, widget: Any, model_id: str) -> None:
    vars(widget)[_UNOPENED] = model_id
    loading.later(lambda: open_loaded(widget))


def open_loaded(value: Any) -> None:
    """Opens the loaded widgets in `value`, each after those that its state names."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            open_loaded(item)
    elif _is_widget(value) and _UNOPENED in vars(value):
        model_id = vars(value).pop(_UNOPENED)
        open_loaded([value._trait_values.get(key) for key in value.keys])
        # Under its old id, the views that are already on the page still reach it.
        if predecessor := live_widgets().pop(model_id, None):
            silence_widget(predecessor)
        value._model_id = model_id
        value.open()


@reducer("ipywidgets.Widget", subclasses=True)
def _widget(saving: Saving, widget: Any) -> Recipe:
    """Unlike traitlets' own pickling, this keeps observers."""
    names = vars(widget) | {"_trait_values": widget._trait_values | {"comm": None}}
    steps: list[Any] = [(add_attributes, *itertools.chain(*names.items()))]
    if widget.comm is not None:
        steps.append((open_widget, widget.model_id))
    return Recipe(new_instance, type(widget), steps=steps)


@reducer("traitlets.BaseDescriptor", subclasses=True)
def _trait(saving: Saving, trait: Any) -> Recipe | None:
    owner, name = trait.this_class, getattr(trait, "name", None)
    if owner and references.name_of(owner) and vars(owner).get(name) is trait:
        return Recipe(attribute, owner, name, keeps_identity=False)
    return None
