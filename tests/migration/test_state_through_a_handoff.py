"""The hard cases of state, through a real handoff: to another folder and another Python, over SSH.

tests/common/state runs every case without a kernel.
Here `FABRIC_ALL_CASES=1` runs them all, in place of a sample.
"""

import os

import pytest

from tests.support.far_account import far_python
from tests.support.notebook import Notebook
from tests.support.pythons import THIS_VERSION, VERSION_WITH_LIBRARIES, need_python
from tests.support.state_cases import all_cases

EVERY = 1 if os.environ.get("FABRIC_ALL_CASES") == "1" else 6
CASES = [case for case in all_cases() if not {"torch", "ipywidgets"} & set(case["needs"])]


@pytest.mark.parametrize("case", CASES[:36:EVERY] + CASES[36:] * (EVERY == 1), ids=lambda case: case["name"])
def test_case(case, folder, host):
    with Notebook(folder) as notebook:
        for cell in case["setup"]:
            assert bool(notebook.attempt(cell).error) == ("# expected-error" in cell)
        lost = set()
        pythons = {THIS_VERSION: far_python(), VERSION_WITH_LIBRARIES: need_python(VERSION_WITH_LIBRARIES)}
        for version, python in pythons.items():
            moved = notebook.fabric(f"handoff {host.words} --python {python}")
            lost |= {entry["name"] for entry in moved["not_carried"]}
            assert moved["python"].startswith(version) and lost == set(case["lost"]), moved["not_carried"]
        notebook.run(case["check"])
