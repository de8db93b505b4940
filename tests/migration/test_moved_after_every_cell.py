"""Real notebooks give the outputs of stock ipykernel, even with a handoff after every cell."""

import json
import re
from pathlib import Path

import nbformat
import pytest

from tests.support.notebook import Notebook

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def outputs(outcome):
    shown = [message["content"]["data"] for message in outcome.messages if "data" in message["content"]]
    return outcome.stdout, outcome.stderr, re.sub(r"0x[0-9a-f]+", "", json.dumps(shown))


@pytest.mark.parametrize("name", ["explore", "train", "undo"])
def test_outputs_are_those_of_stock_ipykernel(name, tmp_path):
    cells = [cell for cell in nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells if cell.cell_type == "code"]
    for folder in ("stock", "fabric"):
        (tmp_path / folder).mkdir()
    with Notebook(tmp_path / "stock", stock=True) as stock, Notebook(tmp_path / "fabric") as fabric:
        fabric.run("%fabric status")
        for cell in cells:
            outcome = fabric.run(cell.source)
            if cell.source.startswith("%fabric"):
                continue
            if "undone" not in cell.metadata.get("tags", ()):
                assert outputs(outcome) == outputs(stock.run(cell.source)), cell.source
            if cell is not cells[-1]:
                assert fabric.fabric("handoff --new")["not_carried"] == [], cell.source
