import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.pythons import THIS_VERSION, need_python

# Importing these takes longer than any case, so it is done once. Cases without them get a bare Python.
PRELOADED = {
    "pandas": "pandas",
    "scikit-learn": "sklearn.linear_model",
    "scipy": "sklearn.linear_model",
    "matplotlib": "matplotlib.figure",
    "torch": "torch._dynamo",
}


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    running = {}
    environment = os.environ | {"IPYTHONDIR": str(tmp_path_factory.mktemp("ipython")), "OMP_NUM_THREADS": "1"}
    environment["PYTHONHASHSEED"] = "0"
    environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def server(version, needs):
        key = (version, *sorted({PRELOADED[need] for need in needs if need in PRELOADED}))
        if key not in running:
            command = [need_python(version), Path(__file__).with_name("notebook.py"), *key[1:]]
            pipe = subprocess.PIPE
            running[key] = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
        return running[key]

    yield server
    for process in running.values():
        process.communicate()


class Notebook:
    """Each `run` is a new process in a new folder, to which the last one's files have moved."""

    def __init__(self, servers, folder):
        self._servers, self._folder, self._numbers = servers, folder, itertools.count()
        self.store, self.workspace = folder / "store", folder / "start"
        self.store.mkdir()
        self.workspace.mkdir()

    def run(self, *steps, python=THIS_VERSION, needs=(), environment=None, tracked=True):
        """Steps are cells' text or dicts. Returns the results of the saves and loads among them."""
        self.workspace = shutil.move(self.workspace, self._folder / f"wörk space {next(self._numbers)}")
        steps = [{"do": "cell", "text": step} if isinstance(step, str) else step for step in steps]
        job = {"workspace": str(self.workspace), "store": str(self.store), "environment": environment or {}}
        server = self._servers(python, needs)
        print(json.dumps(job | {"steps": [{"do": "track"}] * tracked + steps}), file=server.stdin, flush=True)
        answer = json.loads(server.stdout.readline())
        if "error" in answer:
            pytest.fail(f"On Python {python}: {answer['error']}", pytrace=False)
        return [result for result in answer["results"] if result is not None]


@pytest.fixture
def notebook(servers, tmp_path):
    return Notebook(servers, tmp_path)
