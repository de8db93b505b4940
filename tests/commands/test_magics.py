"""The commands, in one real kernel."""

import json
import os

import pytest

from tests.support.lifecycle import run_queued
from tests.support.notebook import Notebook, until
from tests.support.sshd import free_port


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, module_home):
    with Notebook(tmp_path_factory.mktemp("my project é"), "subprocess") as notebook:
        yield notebook


def test_a_cell_with_commands_in_it_is_one_cell(notebook):
    before = notebook.run("1").reply["execution_count"]
    outcome = notebook.run("a = 1; print('one'); a\n%fabric exec echo two {a}\nprint('three')\na + 1")
    assert (outcome.stdout, outcome.value) == ("one\ntwo 1\nthree\n", "2")
    assert [each["execution_state"] for each in outcome.of("status")] == ["busy", "idle"]
    counts = [
        each["execution_count"] for each in (*outcome.of("execute_input"), *outcome.of("execute_result"))
    ]
    assert [*counts, outcome.reply["execution_count"]] == [before + 1] * 3
    assert notebook.run("%fabric list").reply["execution_count"] == before + 2
    assert notebook.run("%load_ext fabric_kernel").messages[2:-1] == []
    assert notebook.value(f"Out[{before + 1}]") == "2"


def test_a_failing_command_stops_its_cell_and_those_queued(notebook):
    outcome, queued = run_queued(notebook, "b = 1\n%fabric exec exit 3\nb = 2", "b = 3")
    assert "exited with code 3" in outcome.error
    assert len(outcome.of("error")[0]["traceback"]) == 1
    assert queued.reply["status"] == "aborted"
    assert "ZeroDivisionError" in notebook.error("1 / 0\n%fabric stop")
    assert "top level" in notebook.error("b = 4\nif b:\n    %fabric stop")
    assert "top level" in notebook.error("get_ipython().run_line_magic('fabric', 'stop')")
    assert notebook.value("b") == "1"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("snapshoot", "Did you mean 'snapshot'"),
        ("handoff bublewrap", "Did you mean 'bubblewrap'"),
        ("handoff aks", "kubernetes"),
        ("handoff", "TARGET is missing"),
        ("handoff host", "use `subprocess`"),
        ("use subprocess --gpu 1", "can't honour --gpu"),
        ("use subprocess --env NOT_SET_ANYWHERE", ".env"),
        ("use subprocess --python 2.1", "2.1"),
        ("use subprocess --setup 'echo no such tool; exit 4'", "failed with code 4. no such tool"),
        ("handoff ssh://127.0.0.1:PORT --ssh-config /dev/null", "127.0.0.1"),
        ("handoff e2b", "E2B_API_KEY"),
        ("restore nothing", "no snapshot 'nothing'"),
        ("upload missing.csv", "missing.csv"),
        ("download missing.csv", "missing.csv"),
        ("import missing.fabric", "no file"),
        ("attach fab-00000000", "no sandbox 'fab-00000000'"),
        ("forget {undefined}", "no variable 'undefined'"),
        ("allow", "no .fabric"),
    ],
)
def test_bad_input_fails_the_cell_and_changes_nothing(notebook, line, message):
    sandbox = notebook.fabric("status")["sandbox_id"]
    outcome = notebook.attempt("kept = 1\n%fabric " + line.replace("PORT", str(free_port())))
    assert message in outcome.error and len(outcome.error) < 400
    assert outcome.stdout == ""
    assert notebook.value("kept") == "1"
    assert [each["id"] for each in notebook.fabric("list")["sandboxes"]] == [sandbox]


def test_json_has_the_documented_keys(notebook):
    status = notebook.fabric("status")
    assert (status["provider"], status["isolated"]) == ("subprocess", False)
    assert status["workspace"] == str(notebook.folder)
    assert notebook.value("import platform; platform.python_version()") == repr(status["python"])
    assert json.loads(notebook.run("%fabric --json").stdout)["sandbox_id"] == status["sandbox_id"]
    providers = {each["name"]: each for each in notebook.fabric("providers")["providers"]}
    assert providers["subprocess"]["usable"] and "E2B_API_KEY" in providers["e2b"]["reason"]
    assert notebook.fabric("exec echo a; echo b >&2; exit 2") == {
        "stdout": "a\n",
        "stderr": "b\n",
        "exit_code": 2,
    }
    for line in ("use subprocess", "handoff subprocess"):
        assert notebook.fabric(line)["sandbox_id"] == status["sandbox_id"]


def test_help_and_cards(notebook):
    assert "Cells run on subprocess" in (bare := notebook.run("%fabric").shown) and "handoff" in bare
    assert "--strict" in notebook.run("%fabric help handoff").shown
    assert notebook.run("%fabric restore --help").shown == notebook.run("%fabric help restore").shown
    outcome = notebook.run("%fabric snapshot '<img src=x onerror=alert(1)>'\n%fabric snapshots")
    for card in outcome.of("display_data")[-2:]:
        assert "&lt;img" in card["data"]["text/html"] and "<img" not in card["data"]["text/html"]
    assert outcome.stdout == ""


def test_snapshots_from_first_to_last(notebook):
    name = "l'été 名前"
    notebook.run(f"%reset -f\nname = {name!r}; rows = [1]; lazy = (row for row in rows)")
    notebook.run("open('made.txt', 'w').write('first')")
    (notebook.folder / "edited.py").write_text("first")
    first = notebook.fabric("snapshot {name}")
    assert (first["name"], first["carried"]) == (name, ["name", "rows"])
    assert [each["name"] for each in first["not_carried"]] == ["lazy"]
    assert first["bytes_total"] > 0 and first["seconds"] > 0

    notebook.run("rows.append(2); extra = 1; open('made.txt', 'w').write('second')")
    (notebook.folder / "edited.py").write_text("second")
    changes = notebook.fabric("diff $name")
    assert (changes["variables"]["added"], changes["variables"]["changed"]) == (["extra"], ["rows"])
    assert changes["files"]["changed"] == ["edited.py", "made.txt"]
    assert "changed  rows" in notebook.run("%fabric diff $name").shown

    restored = notebook.fabric("restore $name")
    assert (restored["files"]["restored"], restored["files"]["kept"]) == (["made.txt"], ["edited.py"])
    assert notebook.value("rows, 'extra' in dir(), open('made.txt').read()") == "([1], False, 'first')"
    notebook.fabric("restore before-restore")
    assert notebook.value("rows, extra, open('made.txt').read()") == "([1, 2], 1, 'second')"
    notebook.fabric("restore $name --files edited.py")
    assert [(notebook.folder / file).read_text() for file in ("edited.py", "made.txt")] == ["first", "second"]

    notebook.fabric("export $name 'a b.fabric'")
    again = notebook.fabric("snapshot $name")
    listed = {each["id"]: each["name"] for each in notebook.fabric("snapshots")["snapshots"]}
    assert (listed[again["id"]], listed[first["id"]]) == (name, first["id"])
    notebook.fabric(f"forget {first['id']}")
    assert "no snapshot" in notebook.error(f"%fabric restore {first['id']}")
    assert notebook.fabric("import 'a b.fabric' copy")["name"] == "copy"
    assert "Did you mean 'copy'" in notebook.error("%fabric restore cpy")
    assert "--trust" in notebook.error("%fabric restore copy")
    assert notebook.fabric("restore copy --trust")["carried"] == ["name", "rows"]


def test_a_snapshot_of_files_alone_leaves_the_variables_and_says_so(notebook):
    notebook.run("stays = 1\n%fabric snapshot full\n%fabric export full files.json --format fabric-json")
    shown = notebook.run("stays = 2\n%fabric import files.json bare\n%fabric restore bare").shown
    assert "unchanged" in shown and notebook.value("stays") == "2"


def test_a_restore_that_crashes_leaves_the_state_as_it_was(notebook):
    bomb = "import os\nclass Bomb:\n    def __reduce__(self): return os._exit, (9,)\nbomb = Bomb()"
    notebook.run(f"{bomb}\nopen('state.txt', 'w').write('old')\n%fabric snapshot bomb")
    notebook.run("del bomb; precious = 7; open('state.txt', 'w').write('new')")
    assert "'bomb'" in notebook.error("%fabric restore bomb")
    assert notebook.value("precious, open('state.txt').read()") == "(7, 'new')"


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("x = 1\n%fabric sn", ["snapshot", "snapshots"]),
        ("%fabric handoff sub", ["subprocess"]),
        ("%fabric handoff docker --dr", ["--dry-run"]),
        ("%fabric restore 'two", ["'two words'"]),
        ("%fabric restore x --files n", ["none"]),
        ("%fabric help rest", ["restore"]),
        ("%fabric upload some", ["some.csv"]),
        ("%fabr", ["%fabric", "%%fabric"]),
    ],
)
def test_tab_completion(notebook, typed, expected):
    notebook.run("%fabric snapshot 'two words'")
    (notebook.folder / "some.csv").touch()
    reply = notebook.finish(notebook.client.complete(typed)).reply
    assert sorted(reply["matches"]) == sorted(expected)
    assert typed[: reply["cursor_start"]] == typed.rpartition(" ")[0] + " " * (" " in typed)


def test_slow_work_shows_progress_and_can_be_interrupted(notebook):
    notebook.run("here = 1")
    request = notebook.send("%fabric handoff subprocess --setup 'sleep 600'")
    notebook.await_text(request, "Running `sleep 600`")
    notebook.manager.interrupt_kernel()
    outcome = notebook.finish(request)
    assert outcome.reply["ename"] == "KeyboardInterrupt"
    assert (outcome.stdout, outcome.of("update_display_data")[-1]["data"]) == ("", {})
    assert len(notebook.fabric("list")["sandboxes"]) == 1
    assert notebook.value("here") == "1"


def test_exec_runs_where_cells_are_and_stops_at_an_interrupt(notebook):
    notebook.run("%mkdir -p sub\n%cd sub")
    request = notebook.send("%fabric exec pwd; echo $$ > pid; echo begun; exec sleep 600")
    notebook.await_text(request, "begun")
    notebook.manager.interrupt_kernel()
    assert notebook.finish(request).stdout.startswith(str(notebook.folder / "sub"))
    notebook.run("%cd ..")
    pid = int((notebook.folder / "sub" / "pid").read_text())
    until(lambda: not os.path.exists(f"/proc/{pid}"))
