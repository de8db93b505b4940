"""What runs beside the notebook's own cells: subshells, looks, and an editor's hidden requests."""

import json

import pytest

from tests.support.notebook import WAIT, Notebook

BLOCK = "print('begun', flush=True); released.wait(); released.clear()"
LIST_VARIABLES = "def _VSCODE_names(): return dir()\nprint(_VSCODE_names())"


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, module_home):
    folder = tmp_path_factory.mktemp("project")
    (programs := tmp_path_factory.mktemp("bin")).joinpath("nvidia-smi").write_text(
        "#!/bin/sh\necho 'NVIDIA L4, 37, 1024, 23034'\necho 'Old card, [N/A], 1, 2'"
    )
    (programs / "nvidia-smi").chmod(0o755)
    env = {"JPY_SESSION_NAME": str(folder / "survey.ipynb"), "PATH": f"{programs}:/usr/bin:/bin"}
    with Notebook(folder, "subprocess", env=env) as notebook:
        yield notebook


def control(notebook, kind, **content):
    return notebook.finish(notebook.request(f"{kind}_subshell_request", content, "control"), "control").reply


def send(notebook, subshell, kind, **content):
    message = notebook.client.session.msg(kind, content)
    message["header"]["subshell_id"] = subshell
    notebook.client.shell_channel.send(message)
    return message["header"]["msg_id"]


def run(notebook, subshell, code):
    return notebook.finish(send(notebook, subshell, "execute_request", code=code, silent=False))


def block(notebook):
    notebook.run("import threading; released = threading.Event()")
    notebook.await_text(cell := notebook.send(BLOCK), "begun")
    return cell


def test_a_subshell_answers_beside_a_cell_and_outlives_a_handoff(notebook):
    subshell = control(notebook, "create")["subshell_id"]
    assert run(notebook, subshell, "loss = 0.25").reply["status"] == "ok"
    for _ in range(2):
        cell = block(notebook)
        found = notebook.finish(send(notebook, subshell, "complete_request", code="los", cursor_pos=3))
        assert "loss" in found.reply["matches"]
        assert "notebook itself" in run(notebook, subshell, "%fabric undo").error
        outcome = run(notebook, subshell, "print(loss); released.set()")
        assert outcome.stdout == "0.25\n"
        assert {each["parent_header"]["subshell_id"] for each in outcome.messages} == {subshell}
        assert notebook.finish(cell).reply["execution_count"] < outcome.reply["execution_count"]
        assert not notebook.fabric("handoff --new")["not_carried"]
    assert control(notebook, "list")["subshell_id"] == [subshell]
    assert control(notebook, "delete", subshell_id=subshell)["status"] == "ok"
    assert "Unknown subshell" in run(notebook, subshell, "1").error


def test_a_subshell_gets_its_own_prompts_and_stops_at_its_own_errors(notebook):
    subshell = control(notebook, "create")["subshell_id"]
    asking = send(
        notebook, subshell, "execute_request", code="1 / int(input())", silent=False, allow_stdin=True
    )
    assert notebook.client.get_stdin_msg(timeout=WAIT)["parent_header"]["msg_id"] == asking
    queued = send(notebook, subshell, "execute_request", code="1", silent=False)
    assert notebook.value("6 * 7") == "42"
    notebook.client.input("0")
    assert "ZeroDivisionError" in notebook.finish(asking).error
    assert notebook.finish(queued).reply["status"] == "aborted"


def test_a_subshell_has_its_thread_from_its_creation_to_its_deletion(notebook):
    count = "len(__import__('threading').enumerate())"
    before = int(notebook.value(count))
    subshell = control(notebook, "create")["subshell_id"]
    assert int(notebook.value(count)) == before + 1
    control(notebook, "delete", subshell_id=subshell)
    assert int(notebook.value(count)) == before


def test_the_control_channel_runs_code_in_order_beside_a_cell_and_names_the_ports(notebook):
    cell = block(notebook)
    first, second = (
        notebook.request("execute_request", {"code": code}, "control")
        for code in ("import time; time.sleep(0.1); order = 1", "print(order); released.set()")
    )
    assert notebook.finish(second, "control").stdout == "1\n"
    assert notebook.finish(first, "control").reply["status"] == notebook.finish(cell).reply["status"] == "ok"
    ports = notebook.finish(notebook.request("connect_request", {})).reply
    assert (ports["shell_port"], ports["hb_port"]) == (notebook.manager.shell_port, notebook.manager.hb_port)


def test_status_answers_while_a_cell_runs_and_shows_the_machines_use(notebook):
    notebook.run("import threading; released = threading.Event()")
    cell = notebook.send(f"import time; time.sleep(1.1); {BLOCK}")
    notebook.await_text(cell, "begun")
    usage = json.loads(notebook.run("%fabric status --json").stdout)["usage"]
    assert 0 <= usage["cpu_percent"] <= 100 and 0 < usage["disk_free"] < usage["disk_total"]
    assert 0 < usage["kernel_memory"] < usage["memory_total"] >= usage["memory_free"]
    assert [gpu["percent"] for gpu in usage["gpus"]] == [37, None]
    assert "NVIDIA L4, 37% busy, 1.1 GB used of 24 GB" in notebook.run("%fabric status").shown
    run(notebook, control(notebook, "create")["subshell_id"], "released.set()")
    assert notebook.finish(cell).reply["status"] == "ok"


def test_undo_goes_past_an_editors_requests(notebook):
    for code in ("rows = [1, 2]", "rows = None"):
        notebook.run(code)
        notebook.run("seen = dir()", store_history=False, stop_on_error=False, allow_stdin=False)
    notebook.run("%fabric undo")
    assert notebook.value("rows") == "[1, 2]"


def test_cells_know_their_notebook_and_their_kernel(notebook):
    assert notebook.value("__session__") == repr(str(notebook.folder / "survey.ipynb"))
    assert notebook.manager.connection_file.rpartition("/")[2] in notebook.run("%connect_info").stdout


def test_an_editor_starts_no_sandbox_but_a_runner_without_history_does(folder):
    unseen = {"store_history": False, "stop_on_error": False, "allow_stdin": False}
    for code, starts in [(LIST_VARIABLES, False), ("print(42)", True)]:
        with Notebook(folder, "command --exec false") as notebook:
            assert bool(notebook.attempt(code, **unseen).error) == starts
