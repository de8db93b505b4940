"""Plotting and statistics objects that their own pickling changes."""

from __future__ import annotations

import sys
from typing import Any

from fabric_kernel.agent.state.context import Saving
from fabric_kernel.agent.state.kinds import references
from fabric_kernel.agent.state.kinds.instances import attribute_steps, new_instance
from fabric_kernel.agent.state.recipes import Recipe, attribute, reducer


@reducer("plotly.Figure", "plotly.BasePlotlyType", subclasses=True)
def _plotly(saving: Saving, part: Any) -> Recipe:
    """Pickle would turn arrays into base64, reorder the layout, and cut traces off from their figure."""
    return Recipe(new_instance, type(part), steps=attribute_steps(saving, part))


@reducer("matplotlib.FigureCanvasBase", subclasses=True)
def _canvas(saving: Saving, canvas: Any) -> Recipe | None:
    # A figure makes itself a new canvas as it loads.
    is_current = id(canvas) in saving.variable_ids and canvas.figure.canvas is canvas
    return Recipe(attribute, canvas.figure, "canvas") if is_current else None


@reducer("scipy.rv_generic", subclasses=True)
def _distribution(saving: Saving, distribution: Any) -> Recipe | None:
    name = str(getattr(distribution, "name", ""))
    is_scipys = getattr(sys.modules["scipy.stats"], name, None) is distribution
    return references.by_name(saving, "scipy.stats", name) if is_scipys else None
