from pathlib import Path

import pytest

from tests.common.state.steps import AS_IF_MANY, SAVE, load

MAKE = """
import json
for seed in range(25):
    globals().update(make_roots(seed, {poison}))
roots = [name for name in list(globals()) if name.startswith("root_")]
sound = [name for name in roots if "poison" not in describe([globals()[name]])]
with open("shape.json", "w") as file:
    json.dump(describe(globals()[name] for name in sound), file)
"""
CHECK = """
assert sorted(name for name in globals() if name.startswith("root_")) == sorted(sound)
assert describe(globals()[name] for name in sound) == json.load(open("shape.json"))
"""


@pytest.mark.parametrize("how", [[], [AS_IF_MANY]], ids=["few", "many"])
@pytest.mark.parametrize("poison", [None, "lambda: (x for x in ())", "Broken"])
def test_random_graphs_keep_their_shape_and_only_the_poisoned_are_lost(notebook, poison, how):
    definitions = Path(__file__).with_name("graphs.py").read_text()
    (saved,) = notebook.run(*how, definitions, MAKE.format(poison=poison), SAVE)
    (report,) = notebook.run(load(saved), CHECK)
    assert bool(report["not_carried"]) == bool(poison)
