"""`%fabric output`, for a page that was closed or reloaded."""

import json
import re

import pytest

from fabric_kernel.supervisor import outputs
from tests.support.lifecycle import gate
from tests.support.notebook import WAIT, Notebook


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, module_home):
    with Notebook(tmp_path_factory.mktemp("project"), "subprocess") as notebook:
        assert "has run none" in notebook.error("%fabric output")
        notebook.run("from IPython.display import HTML, Image, clear_output, display")
        yield notebook


def test_text_displays_and_errors_come_again_in_order(notebook):
    failed = notebook.attempt(
        "print('gone'); clear_output(wait=True); print('before', flush=True)\n"
        "display(Image(b'chart', format='png')); note = display(HTML('old'), display_id=True)\n"
        "print('after', flush=True); 1 / 0"
    )
    number = failed.reply["execution_count"]
    notebook.run("note.update(HTML('new')); 6 * 7")
    notebook.run("print('unseen')", store_history=False, stop_on_error=False)
    notebook.run("%fabric status")
    notebook.error("%fabric outptu")
    assert notebook.run("%fabric output").shown == notebook.run("%fabric output").shown == "42"

    again = notebook.run(f"%fabric output {number}")
    kinds = [message["msg_type"] for message in again.messages[2:-1]]
    assert kinds == ["stream", "display_data", "display_data", "stream", "error"]
    assert again.stdout == "before\nafter\n" and again.of("error") == failed.of("error")
    chart, note = (each["data"] for each in again.of("display_data"))
    assert chart == failed.of("display_data")[0]["data"] and note["text/html"] == "new"

    data = notebook.fabric(f"output [{number}]")
    assert "ZeroDivisionError" in data.pop("traceback")
    expected = {"stdout": again.stdout, "stderr": "", "results": [chart, note], "truncated": False}
    assert data == {"cell": number, "running": False, **expected}
    assert str(number) in notebook.finish(notebook.client.complete("%fabric output ")).reply["matches"]
    assert "not a cell's number" in notebook.error("%fabric output last")
    assert "No output is kept for cell 999" in notebook.error("%fabric output 999")


def test_a_new_page_follows_the_running_cell_and_answers_its_prompt(notebook, tmp_path):
    cell = notebook.send(f"print('early', flush=True)\n{gate(tmp_path / 'go')}print(input('Name? ')); 1 / 0")
    notebook.await_text(cell, "early")
    notebook.client.session.session = "reloaded"
    notebook.client.kernel_info()
    following = notebook.send("%fabric output")
    notebook.await_text(following, "early")

    subshell = notebook.finish(notebook.request("create_subshell_request", {}, "control"), "control").reply
    message = notebook.client.session.msg("execute_request", {"code": "%fabric output --json"})
    message["header"]["subshell_id"] = subshell["subshell_id"]
    notebook.client.shell_channel.send(message)
    so_far = json.loads(notebook.finish(message["header"]["msg_id"]).stdout)
    assert so_far["running"] and so_far["stdout"] == "early\n"

    (tmp_path / "go").touch()
    assert notebook.client.get_stdin_msg(timeout=WAIT)["parent_header"]["msg_id"] == following
    notebook.client.input("Ada")
    outcome = notebook.finish(following)
    assert outcome.stdout == "early\nAda\n" and outcome.of("error")[0]["ename"] == "ZeroDivisionError"
    assert outcome.error is None and "ZeroDivisionError" in notebook.finish(cell).error


@pytest.mark.parametrize("joint", ["flush=True", "end=''"])
def test_a_flood_keeps_its_ends_and_displaces_no_chart(notebook, joint):
    notebook.run(
        "display(Image(b'chart', format='png'))\n"
        "lines = [f'<{n}>' + '\\\\\"é' * 2000 for n in range(400)]\n"
        f"for text in lines if 'flush' in {joint!r} else [''.join(lines)]: print(text, {joint})"
    )
    data = notebook.fabric("output")
    seen = [int(number) for number in re.findall(r"<(\d+)>", data["stdout"])]
    assert seen[0] == 0 and seen[-50:] == list(range(350, 400)) and 100 not in seen
    assert data["truncated"] and data["stderr"].count("left out") == 1 and len(data["results"]) == 1
    assert len(data["stdout"]) < outputs.FIRST_TEXT + outputs.LAST_TEXT


def test_a_widget_clears_only_its_own_output(notebook):
    notebook.run(
        "import ipywidgets; print('outside', flush=True); area = ipywidgets.Output()\n"
        "for frame in range(3):\n    with area: clear_output(wait=True); print(frame, flush=True)"
    )
    assert notebook.fabric("output")["stdout"] == "outside\n2\n"


def test_the_oldest_cells_make_room():
    kept, chart = outputs.Outputs(), json.dumps({"data": {"image/png": "x" * (10 << 20)}}).encode()
    for number in range(10):
        kept.begin(str(number), number, "")
        for _ in range(2):
            kept.add(str(number), "display_data", chart)
    assert [cell.number for cell in kept.newest_first()] == [9, 8, 7, 6, 5, 4]
    assert [entry.kind for entry in kept.current.after(0)] == [outputs.LEFT_OUT, "display_data"]
