"""Jobs beside a notebook that stays, in the kernel and in the extension."""

import random

import pytest

from fabric_kernel.sandbox.lifetime.record import all_records
from tests.support.jobs import in_terminal, start
from tests.support.lifecycle import gate
from tests.support.needs import need_program
from tests.support.notebook import Notebook, until


@pytest.fixture(autouse=True)
def fabric_home(module_home):
    return module_home


@pytest.fixture(scope="module")
def notebook(request, tmp_path_factory, module_home):
    stock = getattr(request, "param", "kernel") == "extension"
    with Notebook(tmp_path_factory.mktemp("project"), "subprocess", stock=stock) as notebook:
        notebook.run("%load_ext fabric_kernel")
        yield notebook


def statuses(notebook):
    return {job["job"]: job["status"] for job in notebook.fabric("jobs")["jobs"]}


def printed(notebook, name):
    return notebook.fabric(f"logs {name}")["stdout"]


def test_jobs_run_side_by_side_with_their_inputs_as_they_were(notebook):
    code = f"print('began', flush=True)\n{gate('go')}print('ended'); result = rates[:], random.random()"
    notebook.run("import random; random.seed(1); rates = [1]; result = None")
    cell = notebook.send(f"%%fabric --background first -o result\n{code}")
    assert "Job 'first' on subprocess is running" in notebook.finish(cell).shown
    notebook.run("rates.append(2)")
    second = start(notebook, "subprocess --background -o result", code)
    assert (second["job"], sorted(second["inputs"])) == ("job-1", ["random", "rates"])
    notebook.run("rates.clear()")
    assert statuses(notebook) == {"first": "running", "job-1": "running"}
    assert "has not been seen to end" in notebook.error("%%fabric --background first\npass")
    assert "runs a job" in notebook.error(f"%fabric attach {second['sandbox_id']}")

    waiting = notebook.send("%fabric wait first")
    notebook.await_text(waiting, "began")
    notebook.manager.interrupt_kernel()
    assert notebook.finish(waiting).reply["status"] == "error"
    (notebook.folder / "go").touch()
    assert notebook.run("%fabric wait first").stdout == "began\nended\n"
    assert notebook.value("result") == f"([1], {(drawn := random.Random(1).random())})"
    assert notebook.fabric("wait job-1")["outputs"] == ["result"]
    assert notebook.value(f"result[0], result[1] == {drawn}") == "([1, 2], False)"
    assert not [record for record in all_records() if record.job or record.id == second["sandbox_id"]]
    assert notebook.fabric("jobs --clear")["jobs"] == []


def test_the_jobs_cell_shows_how_it_goes(notebook):
    cell = notebook.send(f"%%fabric --background shown\nprint('epoch 7')\n{gate('seen')}")
    notebook.outputs(cell, lambda message: "epoch 7" in str(message["content"].get("data")))
    (notebook.folder / "seen").touch()
    notebook.await_text(cell, "is done")
    renamed = notebook.run("%%fabric --background shown\npass")
    assert "kept as 'shown-1'" in renamed.stderr and printed(notebook, "shown-1") == "epoch 7\n"
    notebook.run("%fabric wait shown")


def test_a_failed_job_shows_its_traceback_and_keeps_what_it_had(notebook):
    start(notebook, "--background broken -o best", "best = 3; open('part', 'w').close()\n1 / 0")
    failed = notebook.attempt("%fabric wait broken")
    assert "ZeroDivisionError" in failed.error and "--partial" in failed.error
    assert "/" in "".join(failed.of("error")[0]["traceback"]) and (notebook.folder / "part").exists()
    assert notebook.error("best").startswith("NameError")
    assert (notebook.fabric("wait broken --partial")["status"], notebook.value("best")) == ("failed", "3")
    start(notebook, "--background crashed", "print('last words', flush=True); __import__('os')._exit(9)")
    assert "exited with code 9" in notebook.error("%fabric wait crashed")
    start(notebook, "--background script -l bash", "echo from bash; exit 4")
    failed = notebook.attempt("%fabric wait script")
    assert "exited with code 4" in failed.error and failed.stdout == "from bash\n"


def test_cancel_leaves_time_for_a_checkpoint_and_then_kills(notebook):
    polite = (
        "import time\ntry: print('up', flush=True); time.sleep(600)\n"
        "except KeyboardInterrupt: time.sleep(1.2); open('checkpoint', 'w').close(); print('saved')"
    )
    deaf = "import signal, time; signal.signal(2, signal.SIG_IGN); print('up', flush=True); time.sleep(600)"
    ids = [
        start(notebook, f"--background {n}", code)["sandbox_id"] for n, code in (("a", polite), ("b", deaf))
    ]
    until(lambda: printed(notebook, "a") and printed(notebook, "b"))
    assert "was cancelled" in in_terminal(notebook.folder, "cancel", "a")
    assert (notebook.folder / "checkpoint").exists()
    assert in_terminal(notebook.folder, "logs", "a") == "up\nsaved\n"
    assert "was killed" in notebook.fabric("cancel b --grace 1s")["reason"]
    assert not [record for record in all_records() if record.id in ids]


@pytest.mark.parametrize("notebook", ["extension"], indirect=True)
def test_only_plain_data_comes_from_an_isolated_job_without_trust(notebook):
    need_program("bwrap")
    start(notebook, "bubblewrap --background plain -o scores", "scores = {'a': [1.5]}; print('fitted'); 7")
    start(notebook, "bubblewrap --background code -o model", "class Model: size = 4\nmodel = Model()")
    waited = notebook.run("%fabric wait plain")
    assert waited.stdout == "fitted\n" and "7" in waited.shown.split("\n")
    assert notebook.value("scores") == "{'a': [1.5]}"
    assert "wait code --trust" in notebook.error("%fabric wait code")
    assert notebook.error("model").startswith("NameError")
    notebook.run("%fabric wait code --trust")
    assert notebook.value("model.size") == "4"


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%%fabric --background ssh://lab\npass", "Put the target before"),
        ("%%fabric --background ../up\npass", "A job's name"),
        ("%%fabric --background lacking -i nothing\npass", "no variable 'nothing'"),
        ("%%fabric -o x\npass", "TARGET is missing"),
        ("%fabric wait lacking", "has no job 'lacking'"),
    ],
)
def test_a_slip_is_named(notebook, cell, words):
    assert words in notebook.error(cell)
