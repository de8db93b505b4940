"""The tour's notebook, with its handoff aimed at each main provider, and back."""

import json

import pytest

from fabric_kernel.testing.kernels import OFF_THE_INDEX, assert_nothing_is_left
from tests.support.engines import KERNEL_IMAGE, use_engine
from tests.support.notebook import Notebook
from tests.support.standins.daytona import DaytonaStandIn
from tests.support.standins.exe import ExeDev


@pytest.fixture(params=["e2b", "daytona", "exe", "docker", "podman"])
def words(request, monkeypatch):
    if request.param == "exe":
        with ExeDev() as service:
            yield service.words
    elif request.param == "daytona":
        with DaytonaStandIn().running(monkeypatch):
            yield "daytona"
    elif request.param == "e2b":
        request.getfixturevalue("e2b")
        yield "e2b"
    else:
        use_engine(request.param, monkeypatch)
        yield f"{request.param} --image {KERNEL_IMAGE}"


def test_the_tour_goes_there_and_back(folder, words, pytestconfig):
    cells = json.loads((pytestconfig.rootpath / "notebooks" / "tour.ipynb").read_text())["cells"]
    offline = "".join(f" --env {name}={value}" for name, value in OFF_THE_INDEX.items())
    with Notebook(folder, "subprocess") as notebook:
        outcomes = [
            notebook.run("".join(cell["source"]).replace("handoff --new", f"handoff {words}{offline}"))
            for cell in cells
            if cell["cell_type"] == "code"
        ]
        there = notebook.fabric("status")
        assert there["provider"] == words.split()[0]
        assert "365 days" in "".join(outcome.stdout for outcome in outcomes)
        shown = [each["data"] for outcome in outcomes for each in outcome.of("display_data")]
        assert sum("image/png" in data for data in shown) == 2

        state = "len(rentals), round(float(expected(20))), quarters.tolist(), rng.bit_generator.state"
        before = notebook.value(state)
        assert notebook.fabric("handoff subprocess --trust")["not_carried"] == []
        assert notebook.value(state) == before
    assert len((folder / "output" / "quarters.csv").read_text().splitlines()) == 5
    assert_nothing_is_left(there["sandbox_id"])
