"""`%%fabric`, in the kernel and in the extension."""

import json

import pytest

from fabric_kernel.sandbox.lifetime.record import all_records
from tests.support.needs import need_program
from tests.support.notebook import Notebook, until
from tests.support.sshd import Sshd
from tests.support.standins.e2b import E2BStandIn


@pytest.fixture(scope="module")
def sshd():
    with Sshd() as host:
        yield host


@pytest.fixture(scope="module", params=["kernel", "extension"])
def notebook(request, tmp_path_factory, module_home, sshd):
    need_program("bwrap")
    folder, stock = tmp_path_factory.mktemp("project"), request.param == "extension"
    with Notebook(folder, "subprocess", stock=stock) as notebook:
        notebook.run("%load_ext fabric_kernel\nimport os\nimport numpy as np")
        yield notebook
    until(lambda: not sshd.processes())


def burst(notebook, line, body="pass"):
    return json.loads(notebook.run(f"%%fabric {line} --json\n{body}").stdout)


def test_what_the_cell_reads_goes_once_and_is_never_stale(notebook, sshd):
    notebook.run(
        "data = np.frombuffer(bytearray(os.urandom(4_000_000)), 'u8')\n"
        "scale = 2; unread = 1; result = 'old'\n"
        "class Model:\n    def fit(self): return helper()\n"
        "def helper(): return len(data) * scale\nmodel = Model()"
    )
    first = burst(notebook, f"{sshd.words} -o result", "result = model.fit(); data[:] = 0; left = result")
    assert sorted(first["inputs"]) == ["data", "helper", "model", "scale"]
    assert (first["warm"], first["bytes_sent"] > 4e6, notebook.value("result")) == (False, True, "1000000")

    notebook.run("scale = 3")
    body = "def later(): return unread\nresult = bool(data.all()), helper(), left"
    second = burst(notebook, f"{sshd.words} -o result", body)
    assert (second["warm"], second["sandbox_id"]) == (True, first["sandbox_id"])
    assert second["bytes_sent"] < 1e5
    assert notebook.value("result") == "(True, 1500000, 1000000)"
    assert first["sandbox_id"] in [each["id"] for each in notebook.fabric("list")["sandboxes"]]

    notebook.run("unread = 8; del scale")
    assert notebook.value(f"%%fabric {sshd.words}\nlater(), 'scale' in dir()") == "(8, False)"
    assert notebook.error(f"%%fabric {sshd.words} -i unread\ndata").startswith("NameError")
    assert burst(notebook, sshd.words, "data")["bytes_sent"] < 1e5


def test_files_are_level_before_and_after_even_when_the_cell_fails(notebook, sshd):
    notebook.run("open('in.txt', 'w').write('there'); outcome = 'before'")
    cell = "outcome = open('out.txt', 'w').write(open('in.txt').read() + ' and back')\nprint('said')\n1 / 0"
    failed = notebook.attempt(f"%%fabric {sshd.words} -o outcome\n{cell}")
    assert (failed.error, failed.stdout) == ("ZeroDivisionError: division by zero", "said\n")
    assert (notebook.folder / "out.txt").read_text() == "there and back"
    assert notebook.value("outcome") == "'before'"


def test_input_interrupts_a_crash_and_a_stop(notebook, sshd):
    line = f"%%fabric {sshd.words}"
    request = notebook.send(f"{line}\nimport time; print(input('? '), flush=True); time.sleep(99)")
    notebook.client.get_stdin_msg(timeout=60)
    notebook.client.input("typed")
    notebook.await_text(request, "typed")
    notebook.manager.interrupt_kernel()
    assert notebook.finish(request).error.startswith("KeyboardInterrupt")

    notebook.run("safe = 4")
    assert "variables are safe" in notebook.error(f"{line}\nos._exit(safe)")
    again = notebook.run(f"{line}\nsafe")
    assert (again.value, "This is a new one" in again.stderr) == ("4", True)

    stopped = burst(notebook, sshd.words)["sandbox_id"]
    assert notebook.fabric(f"stop {stopped}")["stopped"] == [stopped]
    assert burst(notebook, sshd.words)["sandbox_id"] != stopped


def test_only_plain_data_leaves_an_isolated_sandbox_without_trust(notebook):
    made = "table = {'a': np.arange(3), 'b': (1.5, None)}\n"
    notebook.run(f"%%fabric bubblewrap -o table\n{made}")
    assert notebook.value("table") == "{'a': array([0, 1, 2]), 'b': (1.5, None)}"

    planted = "import pandas; frame = pandas.DataFrame({'a': [1]}); open('pandas.py', 'w').write('1 / 0')"
    notebook.run(f"%%fabric bubblewrap -o frame\n{planted}")
    (notebook.folder / "pandas.py").unlink()
    assert notebook.value("frame.to_dict()") == "{'a': {0: 1}}"

    trap = "class Trap:\n    def __reduce__(self): return os.mkdir, ('sprung',)\ntrap = [Trap()]; table = 0"
    refusal = notebook.error(f"%%fabric bubblewrap -o table,trap\n{trap}")
    assert refusal.startswith("TrustError") and ": trap." in refusal and "--trust" in refusal
    assert not (notebook.folder / "sprung").exists() and notebook.value("len(table)") == "2"
    notebook.run("%%fabric bubblewrap -o triple --trust\ndef triple(n): return 3 * n")
    assert notebook.value("triple(2)") == "6"


def test_mistakes_are_named_before_anything_starts(notebook):
    before = notebook.fabric("list")["sandboxes"]
    for line, said in [
        ("", "TARGET is missing: it is `%%fabric TARGET`"),
        ("subproces", "Did you mean 'subprocess'?"),
        ("host", "name `subprocess`"),
        ("subprocess -i nothing", "There is no variable 'nothing'"),
        ("subprocess -o a.b", "-o takes a variable's name"),
        ("subprocess --language rusty", "Did you mean 'rust'?"),
        ("subprocess --language bash -o x", "carry Python variables"),
        ("subprocess --gpu A100", "gpu"),
    ]:
        assert said in notebook.error(f"%%fabric {line}\npass")
    assert len(notebook.fabric("list")["sandboxes"]) == len(before)
    assert "no variable 'unset' on bubblewrap" in notebook.error("%%fabric bubblewrap -o unset\npass")
    assert "--output, -o NAME" in notebook.run("%%fabric --help").shown
    assert notebook.finish(notebook.client.complete("%%fabric local --language ru")).reply["matches"] == [
        "rust"
    ]


def test_other_languages(notebook):
    outcome = notebook.attempt(
        "%%fabric bubblewrap --language bash\necho $((6 * 7)) | tee n; ls nope; exit 3"
    )
    assert (outcome.stdout, "nope" in outcome.stderr) == ("42\n", True)
    assert outcome.error == "SandboxError: The bash cell exited with code 3."
    assert (notebook.folder / "n").read_text() == "42\n"
    request = notebook.send("%%fabric bubblewrap -l sh\necho began; sleep 99")
    notebook.await_text(request, "began")
    notebook.manager.interrupt_kernel()
    assert notebook.finish(request).error.startswith("KeyboardInterrupt")


def test_state_from_an_isolated_notebook_obeys_the_same_rule(folder):
    need_program("bwrap")
    with Notebook(folder, "bubblewrap") as notebook:
        notebook.run("numbers = list(range(10_000))\ndef total(): return sum(numbers)")
        assert burst(notebook, "subprocess -o last", "last = numbers.pop()")["bytes_sent"] > 10_000
        assert burst(notebook, "subprocess -o last", "last += numbers.pop()")["bytes_sent"] < 100
        assert notebook.value("last") == "19998"
        assert notebook.error("%%fabric subprocess\ntotal()").startswith("TrustError")
        assert notebook.value("%%fabric subprocess --trust\ntotal()") == "49995000"
        assert len(notebook.fabric("stop")["stopped"]) == 2
        assert all_records() == []


def test_a_billed_sandbox_stops_when_idle_and_no_other_starts_for_it(folder, monkeypatch):
    (folder / ".fabric").write_text("idle_stop: 1s\n")
    with E2BStandIn().running(monkeypatch), Notebook(folder, "e2b") as notebook:
        assert burst(notebook, "e2b", "open('made', 'w').close()")["billed"]
        assert len(all_records()) <= 1
        until(lambda: not all_records())
        assert "without a %%fabric cell" in notebook.run("%fabric list").stderr
    assert (folder / "made").exists()


def test_the_cell_draws_the_notebooks_numbers_and_names_what_it_changed_in_place(notebook):
    seed, draw = "random.seed(0); np.random.seed(0)", "print(random.random(), np.random.rand())"
    plain = notebook.run(f"import random\n{seed}\n{draw}\n{draw}").stdout
    notebook.run(f"{seed}; items, kept, only_read = [], [], [1]")
    cell = notebook.run(f"%%fabric subprocess -o kept\n{draw}; items += only_read; kept.append(1)")
    assert cell.stdout + notebook.run(draw).stdout == plain
    assert "`-o items`" in cell.stderr and "only_read" not in cell.stderr
