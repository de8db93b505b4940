"""Chart data, against the package that E2B's interpreter uses."""

import datetime
import json

import pytest

from fabric_kernel.agent.kernel.charts import describe

Figure = pytest.importorskip("matplotlib.figure").Figure
e2b_charts = pytest.importorskip("e2b_charts")

DAYS = [datetime.date(2024, 1, day) for day in (1, 2, 5)]
SAMPLES = [[1, 2, 3, 4, 5, 6, 30], [2, 4, 6, 8, 10, 14]]
DRAWINGS = {
    "lines": lambda axes: (axes.plot([1, 2, 3], [4, 5, 9], label="a"), axes.axhline(2), axes.plot([3, 1, 2])),
    "dates": lambda axes: axes.plot(DAYS, [1, 2, 3]),
    "categories": lambda axes: axes.plot(["a", "b", "c"], [1, 2, 3]),
    "log": lambda axes: axes.semilogy([1, 10, 1000]),
    "scatter": lambda axes: (
        axes.scatter([1, 2], [3, 4], label="s"),
        axes.scatter([5], [6]),
        axes.axvline(1),
    ),
    "bars": lambda axes: (axes.bar(["a", "b"], [1, 2], label="g"), axes.bar(["a", "b"], [3, 4])),
    "lying bars": lambda axes: axes.barh(["a", "b"], [1, 2]),
    "pie": lambda axes: axes.pie([1, 3, 4], labels=["a", "b", "c"]),
    "boxes": lambda axes: axes.boxplot(SAMPLES, patch_artist=True),
    "plain boxes": lambda axes: axes.boxplot(SAMPLES),
    "image": lambda axes: axes.imshow([[1, 2], [3, 4]]),
}


def drawn(*names):
    figure = Figure()
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(1, len(names), number, title=name, xlabel="time (s)", ylabel="mass [kg]")
        DRAWINGS[name](axes)
    return figure


@pytest.mark.filterwarnings("ignore:The converter attribute", "ignore:Pydantic serializer")
@pytest.mark.parametrize("names", [*((name,) for name in DRAWINGS), ("lines", "pie")], ids="+".join)
def test_the_data_is_what_e2b_gives(names):
    figure = drawn(*names)
    expected = json.loads(json.dumps(e2b_charts.chart_figure_to_dict(figure), default=float))
    assert json.loads(json.dumps(describe(figure), allow_nan=False)) == expected


def test_equal_bars_gaps_and_blank_figures():
    figure = Figure()
    axes = figure.add_subplot()
    assert describe(figure) is None
    axes.bar(["a", "b"], [2, 2])
    assert [(bar["label"], bar["value"]) for bar in describe(figure)["elements"]] == [("a", 2), ("b", 2)]
    axes.clear()
    axes.plot([1, float("nan"), 3])
    assert describe(figure)["elements"][0]["points"] == [[0, 1], [1, None], [2, 3]]
