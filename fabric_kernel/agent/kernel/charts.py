"""A matplotlib figure's data in the form of E2B's code interpreter, with nothing to install."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from fabric_kernel.common.wire.jupyter import CHART_TYPE

_MAX_POINTS = 1_000_000
_UNIT = re.compile(r"\s\((.*?)\)|\[(.*?)\]")

Json = dict[str, Any]


def describe_figures(shell: Any) -> None:
    """From now on a figure that is displayed has its data among its formats."""
    shell.display_formatter.mimebundle_formatter.for_type_by_name("matplotlib.figure", "Figure", formats_of)


def formats_of(figure: Any) -> Json | None:
    chart = describe(figure)
    return {CHART_TYPE: chart} if chart else None


def describe(figure: Any) -> Json | None:
    """None for a figure without data."""
    if not any(axes.has_data() for axes in figure.axes):
        return None
    charts = [_chart(axes) for axes in figure.axes]
    if len(charts) == 1:
        return charts[0]
    title = figure._suptitle.get_text() if figure._suptitle else ""
    return {"type": "superchart", "title": title, "elements": charts}


def _chart(axes: Any) -> Json:
    unknown: Json = {"type": "unknown", "title": axes.get_title() or None, "elements": []}
    try:
        kind = _kind(axes)
        return {**unknown, "type": kind, **_READERS[kind](axes)} if kind else unknown
    except Exception:  # The picture must show, however odd its artists are.
        return unknown


def _kind(axes: Any) -> str | None:
    from matplotlib import collections, lines, patches

    drawn = [*axes.lines, *axes.patches, *axes.collections, *axes.images]
    if all(isinstance(artist, lines.Line2D) for artist in drawn):
        return "line"
    if all(isinstance(artist, (lines.Line2D, patches.PathPatch)) for artist in drawn):
        return "box_and_whisker"
    marks = [artist for artist in drawn if not (isinstance(artist, lines.Line2D) and _is_ruler(artist))]
    kinds = {"scatter": collections.PathCollection, "pie": patches.Wedge, "bar": patches.Rectangle}
    return next((kind for kind, of in kinds.items() if all(isinstance(mark, of) for mark in marks)), None)


def _is_ruler(line: Any) -> bool:
    """A level or upright stroke, such as `axhline` draws."""
    xs, ys = list(line.get_xdata()), list(line.get_ydata())
    return len(xs) == len(ys) == 2 and (xs[0] == xs[1] or ys[0] == ys[1])


def _value(value: Any) -> float | str | None:
    if isinstance(value, str):
        return str(value)
    if type(value).__name__ == "datetime64":
        return str(value.astype("datetime64[s]"))
    if hasattr(value, "isoformat"):
        return value.isoformat()
    try:
        number = float(value)
    except TypeError:
        return str(value)
    return number if number - number == 0 else None  # JSON has no NaN or infinity.


def _rounded(value: Any) -> float:
    return float(f"{float(value):.9g}")


def _captions(axes: Any, *, turned: bool = False) -> Json:
    """With `turned`, categories run up the figure; they are still reported as x."""
    labels = [axes.get_xlabel() or None, axes.get_ylabel() or None]
    captions: Json = {}
    for name, label in zip("yx" if turned else "xy", labels, strict=True):
        unit = _UNIT.search(label or "")
        captions |= {f"{name}_label": label, f"{name}_unit": unit and (unit[1] or unit[2])}
    return captions


def _tick_labels(axis: Any) -> list[str]:
    return [label.get_text() for label in axis.get_ticklabels()]


def _scale(name: str, axis: Any) -> Json:
    from matplotlib.dates import num2date

    converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    labels, scale = _tick_labels(axis), axis.get_scale()
    ticks: list[Any] = [float(tick) for tick in axis.get_ticklocs()]
    if "Date" in type(converter).__name__:
        ticks, scale = [num2date(tick).isoformat() for tick in ticks], "datetime"
    elif scale == "linear" and all(
        tick == at and label != str(at) for at, (tick, label) in enumerate(zip(ticks, labels, strict=False))
    ):
        scale = "categorical"
    return {f"{name}_ticks": ticks, f"{name}_tick_labels": labels, f"{name}_scale": scale}


def _series(axes: Any, series: list[tuple[str, Any, Any]]) -> Json:
    if sum(len(xs) for _, xs, _ in series) > _MAX_POINTS:
        raise ValueError("too many points")
    elements = [
        {"label": label, "points": [[_value(x), _value(y)] for x, y in zip(xs, ys, strict=False)]}
        for label, xs, ys in series
    ]
    return {"elements": elements, **_captions(axes), **_scale("x", axes.xaxis), **_scale("y", axes.yaxis)}


def _lines(axes: Any) -> Json:
    curves = [line for line in axes.lines if not _is_ruler(line)]
    return _series(
        axes, [(re.sub("^_child", "Line ", c.get_label()), c.get_xdata(), c.get_ydata()) for c in curves]
    )


def _columns(points: Any) -> tuple[Any, Any]:
    return points[:, 0], points[:, 1]


def _scatter(axes: Any) -> Json:
    return _series(axes, [(dots.get_label(), *_columns(dots.get_offsets())) for dots in axes.collections])


def _bars(axes: Any) -> Json:
    groups = [group for group in axes.containers if hasattr(group, "patches")]
    turned = any(group.orientation == "horizontal" for group in groups)
    labels = _tick_labels(axes.yaxis if turned else axes.xaxis)
    elements = [
        {
            "label": label,
            "group": re.sub("^_container", "Group ", group.get_label()),
            "value": _value(bar.get_width() if turned else bar.get_height()),
        }
        for group in groups
        for label, bar in zip(labels, group, strict=False)
    ]
    return {"elements": elements, **_captions(axes, turned=turned)}


def _pie(axes: Any) -> Json:
    slices = [(wedge.get_label(), abs(wedge.theta2 - wedge.theta1), wedge.r) for wedge in axes.patches]
    return {"elements": [{"label": n, "angle": _rounded(a), "radius": float(r)} for n, a, r in slices]}


def _boxes(axes: Any) -> Json:
    # A box's first line is its lower whisker, which runs along the axis of values.
    first, cap = axes.lines[0].get_xydata(), axes.lines[2].get_xydata()
    turned = bool(first[0][0] != first[1][0] or cap[0][1] != cap[1][1])
    across, along = (1, 0) if turned else (0, 1)
    elements = []
    for label, box in zip(_tick_labels(axes.yaxis if turned else axes.xaxis), axes.patches, strict=False):
        corners = box.get_path().vertices
        left, right = corners[:, across].min(), corners[:, across].max()
        strokes: list[list[float]] = []
        outliers: list[float] = []
        for line in axes.lines:
            points = line.get_xydata()
            if len(points) and left <= points[:, across].mean() <= right:
                values = [_rounded(value) for value in points[:, along]]
                if line.get_linestyle() == "None":
                    outliers += values
                else:
                    strokes.append(values)
        (first_quartile, low), (third_quartile, high) = strokes[:2]
        quartiles = {
            "first_quartile": first_quartile,
            "median": strokes[4][0],
            "third_quartile": third_quartile,
        }
        elements.append({"label": label, "min": low, **quartiles, "max": high, "outliers": outliers})
    return {"elements": elements, **_captions(axes, turned=turned)}


_READERS: dict[str, Callable[[Any], Json]] = {
    "line": _lines,
    "scatter": _scatter,
    "bar": _bars,
    "pie": _pie,
    "box_and_whisker": _boxes,
}
