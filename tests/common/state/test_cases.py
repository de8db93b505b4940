import importlib.util

import pytest

from tests.common.state.steps import AS_IF_MANY, SAVE, load
from tests.support.needs import missing
from tests.support.pythons import THIS_VERSION, VERSION_WITH_LIBRARIES
from tests.support.state_cases import all_cases

CASES = all_cases()
ONLY_HERE = {"fsspec", "torch", "ipywidgets", "httpx"}
# Whether equal text or NaNs in a large container are one object is left open.
ONLY_AMONG_FEW = {"long_text_and_odd_values", "nan_and_text_keep_their_identity"}


def move(notebook, case, first, *others, how=()):
    """The check comes after one more save, and so shows that saving harms nothing."""
    (saved,) = notebook.run(*how, *case["setup"], SAVE, python=first, needs=case["needs"])
    lost = {}
    for number, python in enumerate(others, 1):
        check = [case["check"]] if number == len(others) else []
        report, saved = notebook.run(load(saved), SAVE, *check, python=python, needs=case["needs"])
        lost |= {entry["name"]: entry["reason"] for entry in report["not_carried"] + saved["not_carried"]}
        assert sorted(lost) == sorted(case["lost"]), str(lost)
        assert not [notice for notice in report["notices"] if "ot carried" in notice]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_moves_to_the_same_python_and_on_to_another(notebook, case):
    if "torch" in case["needs"] and not importlib.util.find_spec("torch"):
        missing("PyTorch")
    last = THIS_VERSION if ONLY_HERE & set(case["needs"]) else VERSION_WITH_LIBRARIES
    move(notebook, case, THIS_VERSION, THIS_VERSION, last)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["name"] not in ONLY_AMONG_FEW], ids=lambda case: case["name"]
)
def test_moves_alike_among_thousands_of_objects(notebook, case):
    if "torch" in case["needs"] and not importlib.util.find_spec("torch"):
        missing("PyTorch")
    move(notebook, case, THIS_VERSION, THIS_VERSION, how=[AS_IF_MANY])


@pytest.mark.parametrize("case", [case for case in CASES if not case["needs"]], ids=lambda case: case["name"])
@pytest.mark.parametrize("route", ["3.10 3.14", "3.14 3.10"])
def test_moves_between_the_oldest_and_the_newest_python(notebook, case, route):
    move(notebook, case, *route.split())
