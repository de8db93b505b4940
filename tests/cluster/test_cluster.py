"""`%fabric cluster`, with one worker in bubblewrap and one on a far server that has no Dask."""

import urllib.request

import pytest

from tests.support.needs import need_program
from tests.support.notebook import WAIT, Notebook, until
from tests.support.wheelhouse import make_wheel

SETUP = """
import os, signal, distributed
def on(worker, function, *arguments):
    return client.submit(function, *arguments, workers=[worker], pure=False)
"""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, module_home, host):
    need_program("bwrap")
    folder = tmp_path_factory.mktemp("project")
    (folder / "helper.py").write_text("def answer():\n    return 1\n")
    with Notebook(folder, "bubblewrap") as notebook:
        notebook.run(SETUP)
        notebook.fabric("cluster bubblewrap --workers 1")
        workers = notebook.fabric(f"cluster {host.words} --workers 1")["workers"]
        assert [each["provider"] for each in workers] == ["bubblewrap", "ssh"]
        notebook.run(f"both = near, far = {[each['sandbox_id'] for each in workers]}")
        yield notebook


def sandboxes(notebook):
    return {each["id"] for each in notebook.fabric("list")["sandboxes"]}


def test_a_cells_function_runs_on_workers_that_cannot_reach_each_other(notebook):
    assert notebook.value("type(client) is distributed.Client") == "True"
    notebook.run("import hashlib\ndigest = lambda data: hashlib.sha256(data).hexdigest()")
    for source, destination in (("near", "far"), ("far", "near")):
        notebook.run(f"data = on({source}, os.urandom, 12_000_000)")
        assert notebook.value(f"on({destination}, digest, data).result() == digest(data.result())") == "True"
    assert "ZeroDivisionError" in notebook.error("on(far, lambda: 1 / 0).result()")


def test_workers_see_the_projects_modules_and_their_edits(notebook):
    ask = "[on(worker, helper.answer).result() for worker in both]"
    assert notebook.value(f"import helper\n{ask}") == "[1, 1]"
    (notebook.folder / "helper.py").write_text("def answer():\n    return 2\n")
    assert notebook.value(ask) == "[2, 2]"
    (notebook.folder / "src").mkdir()
    (notebook.folder / "src" / "deeper.py").write_text("def answer():\n    return 3\n")
    notebook.run("import sys\nsys.path.append('src')\nimport deeper")
    assert notebook.value("on(far, deeper.answer).result()") == "3"


def test_files_pass_between_a_cell_and_its_tasks_at_once(notebook):
    cell = """
from pathlib import Path
Path("question.txt").write_text("ping")
distributed.wait(on(far, lambda: Path("reply.txt").write_text(Path("question.txt").read_text() + " pong")))
Path("reply.txt").read_text()
"""
    assert notebook.value(cell) == "'ping pong'"


def test_a_package_that_is_installed_later_follows(notebook):
    wheel = make_wheel(notebook.folder / "wheels", "tiny", "1.5")
    notebook.run(f"%pip install -q --no-index {wheel}")
    assert notebook.value("on(far, lambda: __import__('tiny').__version__).result()") == "'1.5'"


def test_dataframes_and_joblib(notebook):
    cell = """
import dask.dataframe as dd, pandas as pd
pd.DataFrame({"key": [0, 1, 2] * 100, "value": range(300)}).to_csv("rows.csv", index=False)
rows = dd.read_csv("rows.csv", blocksize=400)
client.compute(rows.to_parquet("rows", compute=False), workers=[far]).result()
dd.read_parquet("rows").shuffle("key").groupby("key").value.sum().compute().sort_index().tolist()
"""
    assert notebook.value(cell) == "[14850, 14950, 15050]"
    cell = """
import joblib
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB
def where(*_):
    return float(distributed.get_worker().name in both)
with joblib.parallel_config(backend="dask"):
    scores = cross_val_score(GaussianNB(), *load_iris(return_X_y=True), cv=3, n_jobs=-1, scoring=where)
scores.tolist()
"""
    assert notebook.value(cell) == "[1.0, 1.0, 1.0]"


def test_the_dashboard_opens_on_this_computer(notebook):
    url = notebook.fabric("cluster")["dashboard"]
    assert notebook.value("client.dashboard_link") == repr(url)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=WAIT) as page:
        assert "bokeh" in page.read().decode()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("cluster subprocess --workers 1", "--trust"),
        ("cluster bubblewrap", "--workers N"),
        ("cluster bubblewrap --workers many", "whole number"),
        ("cluster bubblewrap --workers 100000", "0 to 256"),
        ("cluster bubblewrap --workers 1 --as 2nd", "variable's name"),
        ("cluster bubblewrap --workers 1 --name mine", "--name"),
        ("cluster stop --workers 1", "need a target"),
        ("cluster nowhere --workers 1", "nowhere"),
    ],
)
def test_a_refusal_leaves_the_cluster_as_it_was(notebook, line, words):
    assert words in notebook.error(f"%fabric {line}")
    assert len(notebook.fabric("cluster")["workers"]) == 2


def test_undo_leaves_the_client(notebook):
    notebook.run("number = -1\n%fabric snapshot")
    notebook.run("number = -2")
    notebook.run("%fabric undo")
    assert notebook.value("client.submit(abs, number).result()") == "1"


def test_a_killed_worker_comes_back_and_costs_neither_results_nor_scattered_data(notebook):
    cell = """
import numpy
given = client.scatter(numpy.arange(100_000), workers=[near])
total = client.submit(lambda numbers: int(numbers.sum()), given, workers=[near])
distributed.wait(total)
before = on(near, os.getpid).result()
client.run(lambda dask_worker: dask_worker.name == near and os.kill(os.getpid(), 9), on_error="ignore")
total.result(60), len(given.result(60)), on(near, os.getpid).result(60) != before
"""
    assert notebook.value(cell) == "(4999950000, 100000, True)"


def test_a_lost_sandbox_is_replaced_and_a_smaller_cluster_keeps_its_results(notebook):
    lost = notebook.fabric("cluster")["workers"][0]["sandbox_id"]
    cell = """
kept = client.submit(os.urandom, 8, workers=[near], allow_other_workers=True)
distributed.wait(kept)
client.run(lambda dask_worker: dask_worker.name == near and os.kill(os.getppid(), 9), on_error="ignore")
"""
    notebook.run(cell)
    assert notebook.value("len(kept.result(60))") == "8"
    until(lambda: lost not in sandboxes(notebook))
    notebook.run("client.submit(abs, 0, pure=False).result()\nclient.wait_for_workers(2, 60)")
    near = notebook.fabric("cluster")["workers"][0]["sandbox_id"]
    assert near != lost
    value = notebook.value(f"kept = on({near!r}, os.urandom, 8)\nkept.result()")
    assert [each["provider"] for each in notebook.fabric("cluster bubblewrap --workers 0")["workers"]] == [
        "ssh"
    ]
    assert notebook.value("kept.result()") == value
    assert near not in sandboxes(notebook)


def test_a_handoff_ends_the_cluster_and_says_so(notebook):
    outcome = notebook.run("%fabric handoff --new")
    assert "The cluster has ended" in outcome.stderr and "--workers 1" in outcome.stderr
    assert "a Dask client" in outcome.shown and "a Dask future" in outcome.shown
    assert notebook.fabric("cluster")["workers"] == []
    assert sandboxes(notebook) == {notebook.fabric("status")["sandbox_id"]}
